"""Fu et al.'s in-weights and in-context components."""
