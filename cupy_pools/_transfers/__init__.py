"""Faster copies between the GPU and ordinary NumPy arrays."""
