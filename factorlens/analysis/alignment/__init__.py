"""Distributed alignment search (DAS)."""
