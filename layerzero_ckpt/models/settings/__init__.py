"""Compares the settings that change what a model computes, and that no name or shape of a tensor shows."""
