"""Loaded by a decode node, which then guesses all that it may, and writes each guess to a file."""

import functools
import json
import os
from pathlib import Path

from pd.speculation import fitting, growth
from pd.speculation.mtp import OwnLayer
from tests.support.guesses import telling


def write(answer):
    with Path(os.environ["GUESSES"]).open("a") as file:
        print(json.dumps(answer), file=file)


OwnLayer.guess = telling(write)
growth.LEAST_CHANCE = 0
fitting.Speculator = functools.partial(fitting.Speculator, now=lambda: 0.0)
