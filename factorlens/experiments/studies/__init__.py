"""The two papers' experiments, and the judging of their claims."""
