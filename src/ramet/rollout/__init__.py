"""Growing trees: the renderer, the policy and the episode loop."""
