import re

import pytest

from pd.config.compatibility import check_compatibility, find_conflicts, gpu_defaults
from pd.config.rules import PairRule
from pd.config.settings import ALL_FIELDS, NodeSettings, RouterSettings, ServeSettings
from pd.errors import StartupError

ROLES = ["prefill", "decode"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_tokens": 4}, "--draft-tokens needs --speculate$"),
        ({"nic": "mlx5_0", "transport": "tcp"}, "--nic needs --transport auto or ucx"),
        ({"libucp": "libucp.so", "transport": "shm"}, "--libucp needs --transport auto or ucx"),
        ({"ssl_keyfile": "key.pem"}, "--ssl-keyfile needs --ssl-certfile"),
        ({"backend": "reference", "kernels": "portable"}, "--kernels has no effect with --backend reference"),
        ({"offload": True, "offload_disk_gib": 0, "offload_dir": "kv"}, "--offload-dir has no effect with"),
        ({"prefill": 0, "prefill_tp": 2}, "--prefill-tp has no effect with --prefill 0"),
        ({"offload": True, "decode_tp": 2}, "not built for a node of several ranks; use --decode-tp 1"),
        ({"offload": True, "resident_tokens": 256, "speculate": "mtp"}, "mtp is not built to work with --resident"),
    ],
)
def test_settings_that_do_not_go_together_are_refused_by_name(settings, message):
    with pytest.raises(StartupError, match=message):
        check_compatibility(ServeSettings(**settings), ROLES)


@pytest.mark.parametrize(
    "settings",
    [
        RouterSettings(),
        ServeSettings(),
        ServeSettings(speculate="ngram", draft_tokens=4, nic="mlx5_0"),
        ServeSettings(transport="ucx", nic="mlx5_0", libucp="libucp.so"),
        ServeSettings(offload=True, offload_dir="kv", resident_tokens=256, speculate="ngram"),
    ],
)
def test_settings_that_go_together_pass(settings):
    assert not list(find_conflicts(settings, ROLES))


def test_each_rule_about_a_pair_names_a_setting_that_exists():
    rules = [rule for field in ALL_FIELDS.values() for rule in field.metadata if isinstance(rule, PairRule)]
    assert rules
    assert {rule.other for rule in rules} <= ALL_FIELDS.keys()


def test_the_help_of_a_setting_gives_its_default_on_a_gpu():
    stated = {
        name: int(match[1])
        for name, field in ALL_FIELDS.items()
        if (match := re.search(r"On a GPU the default is (\d+)", field.description))
    }
    assert gpu_defaults() == stated != {}


def test_a_node_is_not_held_to_the_other_roles_ranks():
    assert not list(find_conflicts(NodeSettings(offload=True, prefill_tp=2), ["decode"]))
