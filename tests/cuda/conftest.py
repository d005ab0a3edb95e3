import os

import pytest
import torch


@pytest.fixture(autouse=True)
def gpus():
    """How many a test may use. Under the interpreter that is any number."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return 8
    assert torch.cuda.is_available(), "these tests need a GPU, or TRITON_INTERPRET=1"
    return torch.cuda.device_count()


@pytest.fixture(autouse=True)
def self_test(monkeypatch):
    """The interpreter is too slow to run it for each engine in this process. test_self_test.py overrides this."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.setattr("pd.node.loading.check_rank", lambda *arguments: True)
        monkeypatch.setattr("pd.node.loading.check_model", lambda *arguments: True)
