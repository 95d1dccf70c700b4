"""Learners built by hand, so that their mechanisms are known."""
