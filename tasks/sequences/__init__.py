"""Tasks whose episodes are sequences of tokens."""
