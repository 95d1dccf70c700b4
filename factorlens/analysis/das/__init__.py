"""Distributed alignment search: `das.py` from the top, and what it is made of."""
