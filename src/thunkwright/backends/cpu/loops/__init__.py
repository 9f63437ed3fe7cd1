"""From the loop IR to SIMD loops."""
