"""The names and config keys of the blocks that several model types share."""
