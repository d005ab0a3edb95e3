import pytest

from pd.config.compatibility import check_compatibility, find_conflicts
from pd.config.settings import NodeSettings, RouterSettings, ServeSettings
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


def test_a_node_is_not_held_to_the_other_roles_ranks():
    assert not list(find_conflicts(NodeSettings(offload=True, prefill_tp=2), ["decode"]))
