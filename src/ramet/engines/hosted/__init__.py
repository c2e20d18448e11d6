"""Chat APIs, which give text and no token ids."""
