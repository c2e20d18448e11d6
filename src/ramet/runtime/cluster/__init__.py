"""Learners, rollout workers and environments as Ray actors. Only this package imports Ray."""
