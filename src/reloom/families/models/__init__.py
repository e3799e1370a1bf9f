"""The tables of the model types. Close kin share a file."""
