"""The error that ends start-up."""


class StartupError(Exception):
    """A cause that the operator can mend. Its text is shown as one line, without a traceback."""
