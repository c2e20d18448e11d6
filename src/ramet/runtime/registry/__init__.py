"""Turning `--env`, `--reward` and `--tools` into objects: built-in ones, and the user's own."""
