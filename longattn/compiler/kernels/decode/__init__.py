"""Attention for a few queries against many keys, whose speed is that of memory."""
