"""A run's folder. All SQL is in this package."""
