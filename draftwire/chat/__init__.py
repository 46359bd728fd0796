"""From a conversation to the text of a prompt, for serving and for training alike."""
