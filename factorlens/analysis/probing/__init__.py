"""Reading a variable from activations."""
