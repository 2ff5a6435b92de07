"""Optimizer state by parameter name. Needs only torch."""

from .names import key_to_fqn

__all__ = ["key_to_fqn"]
