"""The most that a text may ask for. docs/formats.md states the same figures."""

TEXT_SIZE = 2**30  # characters
NESTING = 100  # tuples within tuples, and brackets within brackets
CALL_DEPTH = 1000  # calls, loops and branches within each other
RANK = 64
ELEMENTS = 2**48  # in one array
