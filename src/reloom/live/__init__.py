"""Models in memory: loading, filling and verifying them. These need torch."""
