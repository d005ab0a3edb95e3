"""An argument parser whose errors are one line."""

import argparse
import sys
from typing import NoReturn

from pd.runtime.process import print_error


class CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"{message}; see `{self.prog} --help`")
        sys.exit(2)
