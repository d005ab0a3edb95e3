"""Loaded by a decode node, which then guesses all that it may, and writes each guess to a file."""

import json
import os
from pathlib import Path

from pd.speculation import growth
from pd.speculation.mtp import OwnLayer
from tests.support.guesses import telling
from tests.support.prices import make_guesses_free


def write(answer):
    with Path(os.environ["GUESSES"]).open("a") as file:
        print(json.dumps(answer), file=file)


OwnLayer.guess = telling(write)
growth.LEAST_CHANCE = 0
make_guesses_free()
