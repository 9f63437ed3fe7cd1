"""Timings beside XLA:CPU. `python -m benchmarks` runs the programs, and `python -m benchmarks.sweep` single ops."""
