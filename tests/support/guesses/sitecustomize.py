"""Loaded by a decode node, which then guesses all that it may, and writes each guess to a file."""

import json
import os
from pathlib import Path

from pd.spec_decode import tree as growth
from pd.spec_decode.drafters.mtp import MTPDrafter
from tests.support.guesses import telling
from tests.support.prices import make_drafting_free


def write(answer):
    with Path(os.environ["GUESSES"]).open("a") as file:
        print(json.dumps(answer), file=file)


MTPDrafter.propose = telling(write)
growth.MIN_PATH_PROB = 0
make_drafting_free()
