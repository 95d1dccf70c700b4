"""Models from outside."""

from factorlens.models.wrapped.model import WrappedModel

__all__ = ["WrappedModel"]
