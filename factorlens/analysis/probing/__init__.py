"""Probes: `probe.py` from the top, and what it is made of."""
