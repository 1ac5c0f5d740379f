"""The one form in which the adapter refuses a model, a mask or an option."""

OTHER_IMPLEMENTATION = 'Load the model with attn_implementation="sdpa" or "eager" instead.'


def refusal(what: str, remedy: str = OTHER_IMPLEMENTATION) -> ValueError:
    """Return the error for something that would otherwise be ignored."""
    return ValueError(f'attn_implementation="longattn" cannot honour {what}. {remedy}')
