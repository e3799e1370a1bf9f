"""What transformers builds and loads for each of its model types. scripts/catalogue.py writes the data."""
