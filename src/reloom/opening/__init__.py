"""Leads from what the user typed to a `Model`."""
