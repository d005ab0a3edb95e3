import json
import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys
from pd.config.settings import ProcessSettings
from pd.runtime.logs import configure_logging

configure_logging("router", ProcessSettings(log_format=sys.argv[1]))
for name in ("router.api.middleware", "pd.core.engine"):
    try:
        {}[f"{name} saw this"]
    except KeyError:
        logging.getLogger(name).exception("it crashed")
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_an_exception_that_may_quote_a_client_is_logged_without_its_message(form):
    log = subprocess.run([sys.executable, "-c", SCRIPT, form], capture_output=True, text=True).stderr
    assert log.count("KeyError") == 2
    assert "pd.core.engine saw this" in log
    assert "router.api.middleware saw this" not in log
    if form == "json":
        assert [json.loads(line)["message"] for line in log.splitlines()] == ["it crashed"] * 2


TASKS = """
import asyncio, logging
from pd.config.settings import ProcessSettings
from pd.runtime.logs import configure_logging

configure_logging("router", ProcessSettings())
words = "private words"

async def fail():
    raise ValueError(words)

async def main():
    asyncio.create_task(fail())
    asyncio.get_running_loop().call_soon(int, words)
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    except Exception:
        logging.getLogger("router").exception("it crashed")

asyncio.run(main())
"""


def test_asyncio_quotes_no_arguments_and_a_group_shows_its_members():
    log = subprocess.run([sys.executable, "-c", TASKS], capture_output=True, text=True).stderr
    assert "private words" not in log
    assert "Exception in callback" in log and "never retrieved" in log
    assert "ValueError" in log.partition("ExceptionGroup")[2]
