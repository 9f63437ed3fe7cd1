"""The native part of the runtime, written in the kernel language. It is the same code for every program."""
