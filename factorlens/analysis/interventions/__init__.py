"""Changing activations, and judging by the answers."""
