"""Reads checkpoints without writing any: `diff`, `--check` and `inspect`."""
