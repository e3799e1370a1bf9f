"""What runs jobs and checks: threads, or a Ray cluster."""
