"""Small models whose mechanism is known by construction. `exam_models.EXAM` lists them."""
