"""All the analyses of a latent in one call, and the verdict on them."""
