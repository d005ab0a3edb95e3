"""The exceptions that several packages raise or catch."""


class StartupError(Exception):
    """An error whose cause the operator can fix. Its text is shown as one line, without a traceback."""


class GrammarError(Exception):
    """A request's grammar is invalid or too complex, so retrying it on another node would not help."""


class DeviceLost(StartupError):
    """The device has failed, and nothing more can run on it. The node leaves, and its requests fail over."""
