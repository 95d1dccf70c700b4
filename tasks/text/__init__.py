"""Tasks whose inputs and answers are text."""
