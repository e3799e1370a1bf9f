"""Follows transformers' constructors with a config that is left open, to learn which tensors they make."""
