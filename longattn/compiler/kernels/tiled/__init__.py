"""Attention over tiles of neighbouring queries and keys."""
