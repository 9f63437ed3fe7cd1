"""Running one program on several devices: threads of this process, or MPI ranks."""
