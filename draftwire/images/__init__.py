"""Images on their way to the target: `content.py` in a chat, `files.py` as files, and `spans.py` in a prompt."""
