"""Translates between a run's `args` and a model's settings."""
