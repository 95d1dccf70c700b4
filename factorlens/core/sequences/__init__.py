"""Tasks whose episodes are token sequences."""
