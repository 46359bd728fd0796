"""The operations, carried out. A back end knows no model family."""
