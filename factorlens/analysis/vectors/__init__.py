"""Vectors that stand for one value of a latent: task vectors and function vectors."""
