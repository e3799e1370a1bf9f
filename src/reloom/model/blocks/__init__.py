"""The kinds of block that models are made of, one to a file."""
