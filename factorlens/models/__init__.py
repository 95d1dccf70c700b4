"""One set of hooked blocks, and the architectures built from them."""
