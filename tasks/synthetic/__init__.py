"""Mittal et al.'s regression and classification tasks."""
