"""The C core of the CPU runner. `_native` is absent where it could not be built."""
