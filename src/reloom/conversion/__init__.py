"""A conversion: its plan, its execution and resumption, a run's saves, and the report."""
