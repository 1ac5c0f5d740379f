"""Descriptions of which keys each query sees."""
