"""Rewrites that only pay with many cores: each removes a serial stretch, or the barriers of a loop."""
