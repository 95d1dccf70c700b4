"""Which parts of a model write a subspace."""
