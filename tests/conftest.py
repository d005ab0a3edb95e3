import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.checkpoints import save_tiny_llama
from tests.support.families import save_family

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Keeps the developer's own settings and cache out of the tests, and out of the processes that they start.

    TEST_CACHE names a directory to keep between runs, which saves compiling the kernels again.
    """
    directory = Path(os.environ.get("TEST_CACHE") or tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PD_")]:
            patch.delenv(name)
        patch.setenv("PD_CACHE_DIR", str(directory))
        patch.setenv("PD_DEVICE", "cpu")
        yield directory


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """From a name in FAMILIES to a tiny checkpoint's directory."""
    return functools.cache(lambda name: save_family(name, tmp_path_factory.mktemp(name)))
