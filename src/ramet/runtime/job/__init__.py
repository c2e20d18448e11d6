"""A job's settings and tasks, which are read and checked before the model loads."""
