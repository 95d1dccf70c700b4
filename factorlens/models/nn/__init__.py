"""The hooked blocks that every architecture is made of."""
