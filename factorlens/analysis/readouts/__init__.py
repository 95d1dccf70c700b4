"""Linear and user-given readouts of a variable from plain features."""
