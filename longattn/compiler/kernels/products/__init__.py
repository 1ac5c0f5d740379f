"""The slot products and the block-sparse product."""
