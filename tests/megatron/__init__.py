"""Tests on real Megatron and the real MindSpeed."""
