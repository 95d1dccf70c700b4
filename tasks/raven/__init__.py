"""Symbolic Raven's progressive matrices."""
