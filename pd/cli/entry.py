"""Starts the `pd` command. It imports the rest late, since that takes long enough for a Ctrl-C to land in it."""

import io
import os
import sys


def run() -> None:
    try:
        _use_utf8()
        from pd.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(130)


def _use_utf8() -> None:
    """Lets output, paths, arguments and variables hold any Unicode text, here and in child processes.

    Python's UTF-8 mode can only be chosen as the interpreter starts, so in another locale the command starts again.
    """
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        arguments = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper):  # It is None if the descriptor is closed.
        sys.stdout.reconfigure(errors="backslashreplace")
