"""The `torch.library` operators, with their shape rules and gradients."""
