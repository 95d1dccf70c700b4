"""Models from outside, and prompts and free answers for language models."""
