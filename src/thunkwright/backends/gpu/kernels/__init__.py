"""The GPU's kernels: the loop IR and the kernel language, spread over blocks of threads."""
