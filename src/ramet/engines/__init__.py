"""Engines turn prompt ids into sampled ids and their log-probabilities."""
