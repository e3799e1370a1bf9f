"""Lazy tensors and dtypes."""
