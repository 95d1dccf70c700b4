"""Our own architectures, a file each."""
