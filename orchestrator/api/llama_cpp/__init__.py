"""llama.cpp's own route for code completion."""
