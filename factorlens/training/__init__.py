"""The training loop, its data streams and its checkpoints."""
