"""The plugin's client for GPUs, whose buffers are device memory. Only a process that asks for it imports it."""

from thunkwright.jax.pjrt.gpu.client import GpuClient

__all__ = ["GpuClient"]
