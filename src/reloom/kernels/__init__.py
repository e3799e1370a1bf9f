"""The tuned arithmetic, and every use of a private torch name."""
