"""A causal language model run over a token trie."""
