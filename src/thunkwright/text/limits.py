"""The most that a text may ask for. docs/formats.md states the same figures."""

TEXT_SIZE = 2**30  # characters
NESTING = 100  # tuples within tuples, and calls within calls
RANK = 64
ELEMENTS = 2**48  # in one array
