"""Which algorithm a model runs."""
