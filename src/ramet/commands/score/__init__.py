"""Scoring replies that already exist, in a file or in a stored run. Nothing here imports torch."""
