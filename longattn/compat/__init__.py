"""Drop-in replacements for flash-attn, NATTEN, and the kernels of Longformer and Pyraformer."""
