"""A lab's private model, and its table for reloom."""
