"""From fused computations to memory: a schedule, buffers with the copies that they need, and offsets."""
