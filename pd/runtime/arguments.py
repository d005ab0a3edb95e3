"""The argument parser that all of pd's commands use."""

import argparse
import sys
from typing import NoReturn

from pd.runtime.process import print_error


class CommandParser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        print_error(f"{message}; see `{self.prog} --help`")
        sys.exit(2)
