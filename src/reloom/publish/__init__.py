"""An output while it is being written, on each kind of storage."""
