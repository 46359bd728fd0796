"""The flags of vLLM and llama.cpp, put in our terms.

One that has no equal here is passed over only if it cannot change an answer. Any other is refused.
"""
