"""Where the `pd` command starts. Importing the rest takes long enough for a Ctrl-C to land in it."""

import sys


def run() -> None:
    try:
        from pd.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(130)
