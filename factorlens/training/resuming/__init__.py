"""A run's folder, and stopping and resuming the run."""
