"""A task's description, and the episodes and counterfactual pairs that follow from it."""
