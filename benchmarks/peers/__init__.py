"""Other engines. They run in environments of their own, and import nothing of Draftwire."""
