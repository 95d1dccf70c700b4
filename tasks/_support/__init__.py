"""What several of the built-in tasks share."""
