"""Tasks, messages, environments, scores and trees. Nothing here imports torch."""
