"""Vision towers, which turn a picture into embeddings for the language model. `table.py` lists them."""
