"""How the flags for tensor parallelism give a process its rank."""

import pytest

from pd.config.loading import load_settings
from pd.config.settings import NodeSettings
from pd.distributed.rank_info import describe_mismatch, find_rank_info, shared_config_of
from pd.errors import StartupError
from tests.support.engines import worker_spec

LEADER = {"leader": "127.0.0.1:8300", "decode_tp": 4}


def test_a_hosts_first_rank_starts_its_others():
    info = find_rank_info("decode", load_settings(NodeSettings, LEADER | {"local_ranks": "1-3"}))
    assert (info.rank, info.world_size, list(info.to_start), info.counts) == (1, 4, [2, 3], (4, 3))


def test_ranks_must_all_tune_or_none_because_tuning_runs_one_more_forward_pass(tiny):
    config = worker_spec(tiny).config

    def shared(**changes):
        settings = load_settings(NodeSettings, LEADER | {"local_ranks": "0-1"} | changes)
        return shared_config_of(find_rank_info("decode", settings), settings, config)

    mismatch = describe_mismatch(shared(tuning_budget=60), 2, shared(tuning_budget=0))
    assert mismatch == "the ranks differ in --tuning-budget: rank 0 has 60.0, and rank 2 has 0.0"
    assert shared(tuning_budget="120") == shared()


MISTAKES = [
    (LEADER | {"local_ranks": "2-4"}, "--local-ranks is 2-4, and --decode-tp 4 has 0 to 3"),
    (LEADER | {"local_ranks": "3-1"}, "--local-ranks is 3-1"),
    (LEADER | {"local_ranks": "1,2"}, "a run of them such as 4-7"),
    (LEADER, "--leader is for a node on several hosts"),
    ({"decode_tp": 2, "local_ranks": 1}, "--local-ranks needs --leader"),
    ({"leader": "0.0.0.0:8300"}, "it should name one address"),
    ({"leader": "one:8300,two:8300"}, "it should be HOST:PORT"),
    (LEADER | {"leader": "10.0.0.1:8300", "local_ranks": 0}, "needs a --cluster-host"),
    ({"decode_tp": 2, "kv_port": 65531}, "2 ranks need 6 ports"),
    ({"decode_tp": 0}, "--decode-tp is 0"),
]


@pytest.mark.parametrize(("flags", "message"), MISTAKES)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(StartupError, match=message):
        find_rank_info("decode", load_settings(NodeSettings, flags))
