"""Hypotheses about how a model computes its answers."""
