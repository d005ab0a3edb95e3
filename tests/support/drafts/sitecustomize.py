"""Loaded by a decode node, which then drafts as much as it may, and writes each proposal to a file."""

import json
import os
from pathlib import Path

from pd.spec_decode import tree
from pd.spec_decode.drafters.mtp import MTPDrafter
from tests.support.drafts import recording
from tests.support.prices import make_drafting_free, replace_attribute


def write(proposal):
    with Path(os.environ["DRAFTS_FILE"]).open("a") as file:
        print(json.dumps(proposal), file=file)


replace_attribute(MTPDrafter, "propose", recording(write))
replace_attribute(tree, "MIN_PATH_PROB", 0)
make_drafting_free()
