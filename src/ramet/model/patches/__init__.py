"""Faster replacements for parts of a transformers model."""
