"""Drop-in replacements for the kernels of Longformer and Pyraformer."""
