"""LAPACK calls on the CPU: `tiny` unrolls the smallest into HLO, and `kernels` calls the library for the rest."""
