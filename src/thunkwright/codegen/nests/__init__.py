"""From the loop IR's expressions to LLVM, for the CPU and the GPU alike."""
