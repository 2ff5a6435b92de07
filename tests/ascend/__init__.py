"""Tests under the real MindSpeed-LLM and MindSpeed-MM. scripts/ascend runs them."""
