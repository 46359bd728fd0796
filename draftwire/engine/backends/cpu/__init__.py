"""The native back end, which is exact to the bit."""
