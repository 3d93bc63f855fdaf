"""The argument parser of the commands that take no settings."""

import argparse
from typing import NoReturn

from puffer_ext.tables import printable


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse repeats stray arguments as they are, and a glob can match any file's name."""
        super().error(printable(message))
