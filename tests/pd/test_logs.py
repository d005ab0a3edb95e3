import json
import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys
from pd.config import ProcessSettings
from pd.logs import configure_logging

configure_logging("router", ProcessSettings(log_format=sys.argv[1]))
for name in ("router.openai.envelope", "pd.engine"):
    try:
        {}[f"{name} saw this"]
    except KeyError:
        logging.getLogger(name).exception("it crashed")
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_an_exception_that_may_quote_a_client_is_logged_without_its_message(form):
    log = subprocess.run([sys.executable, "-c", SCRIPT, form], capture_output=True, text=True).stderr
    assert log.count("KeyError") == 2
    assert "pd.engine saw this" in log
    assert "envelope saw this" not in log
    if form == "json":
        assert [json.loads(line)["message"] for line in log.splitlines()] == ["it crashed"] * 2
