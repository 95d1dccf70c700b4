"""Language models: from a task's texts to prompts, and from logits to graded answers."""
