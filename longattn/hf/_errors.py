"""The one form in which the adapter refuses a model, a mask or an option."""

# Every model has eager attention. Many have no other.
USE_EAGER = 'Call model.set_attn_implementation("eager") to run it without longattn.'


def refusal(what: str, remedy: str = USE_EAGER) -> ValueError:
    """Return the error for something that would otherwise be ignored."""
    return ValueError(f'attn_implementation="longattn" cannot honour {what}. {remedy}')
