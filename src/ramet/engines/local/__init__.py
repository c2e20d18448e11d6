"""ramet's own engine, which samples from a trie of keys and values."""
