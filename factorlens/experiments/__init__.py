"""Work that spans several runs."""
