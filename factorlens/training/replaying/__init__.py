"""Steps on CUDA that are recorded once and then replayed, so that they do not wait on the host."""
