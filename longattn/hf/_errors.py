"""How the adapter refuses a model, a mask or an option, or warns that a model ignores one."""

import warnings
from typing import Any

import torch

# Every model has eager attention. Many have no other.
USE_EAGER = 'Call model.set_attn_implementation("eager") to run it without longattn.'
ONE_A_ROW = "Give each document a row of its own."


def refusal(what: str, remedy: str = USE_EAGER) -> ValueError:
    """Return the error for something that would otherwise be ignored."""
    return ValueError(f'attn_implementation="longattn" cannot honour {what}. {remedy}')


def warn_of_documents(model: torch.nn.Module, arguments: Any, options: dict[str, Any]) -> None:
    """The hook of a model that ignores documents' bounds. Pickles refer to it by name."""
    if options.get("cu_seq_lens_q") is not None:
        _warn(
            f"{type(model).__name__} ignores cu_seq_lens_q, with longattn as without it, so they "
            f"do not keep documents from seeing each other. {ONE_A_ROW}"
        )


@torch.compiler.assume_constant_result
def _warn(message: str) -> None:
    """A compiler calls this as it traces, and does not break its graph."""
    warnings.warn(message, stacklevel=2)
