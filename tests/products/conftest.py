from support.products import launches  # noqa: F401
