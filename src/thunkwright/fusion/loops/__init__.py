"""The loop IR between a fusion and LLVM, its index algebra, and the lowering of HLO to it."""
