"""Inference engines that hold their own copy of the weights."""
