"""Evaluation, probes and DAS. They know a model only through `core.protocol.Model`."""
