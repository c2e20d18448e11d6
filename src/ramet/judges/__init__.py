"""Rewards that a model gives. Each can score a whole episode, or the last step of a part of one."""
