"""Attention of one query at a time, over a list of keys."""
