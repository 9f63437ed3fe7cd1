"""The host side of the GPU back end. All of it but `cuda.py` also runs on the simulator."""
