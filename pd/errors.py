"""Errors that cross packages."""


class StartupError(Exception):
    """A cause that the operator can mend. Its text is shown as one line, without a traceback."""


class GrammarError(Exception):
    """A request's grammar is wrong or too complex, which no other node would mend."""
