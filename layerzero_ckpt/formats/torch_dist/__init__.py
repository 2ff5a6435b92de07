"""Megatron's distributed format."""
