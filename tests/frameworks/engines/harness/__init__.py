"""The judge's other half, which runs in the engines' own environment."""
