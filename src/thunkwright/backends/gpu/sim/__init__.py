"""A simulated device, for checking kernels and host code on a machine that has no GPU."""
