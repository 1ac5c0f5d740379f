"""Move transformers' Longformer and LED onto longattn's kernels."""

from typing import TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model) -> Model:
    """Change every Longformer and LED encoder inside `model` in place, and return `model`.

    Parameters, their names and the configuration stay as they are, so optimisers and checkpoints
    carry over in both directions. Other models in the process are not affected, and a second call
    changes nothing.
    """
    # Deferred so that users of other models do not pay for importing these two.
    from longattn.hf._longformer import is_attention, patched_class

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module; got {type(model).__name__}.")
    if not any(is_attention(module) for module in model.modules()):
        raise TypeError(
            f"patch takes a model that contains a Longformer or an LED encoder; got "
            f'{type(model).__name__}. Load other models with attn_implementation="longattn".'
        )
    # Everything is checked before anything is changed, so a refused model is left as it was.
    changes = [
        (module, new_class)
        for module in model.modules()
        if (new_class := patched_class(module)) is not None
    ]
    for module, new_class in changes:
        module.__class__ = new_class
    return model
