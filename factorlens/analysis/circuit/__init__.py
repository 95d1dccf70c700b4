"""Circuits of attention heads: `circuit.py` from the top, and what it is made of."""
