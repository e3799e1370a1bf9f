"""Bytes at a path or URL."""
