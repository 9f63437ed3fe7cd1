"""Calls of the LAPACK library, for what `linalg` has no kernel of our own for."""
