"""An OpenAI-compatible endpoint that records each call as a turn, for agents that you wrote."""
