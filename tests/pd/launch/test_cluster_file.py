"""Reading a cluster file."""

import re
from pathlib import Path

import pytest

from pd.config.settings import NodeSettings, RouterSettings
from pd.errors import StartupError
from pd.launch.actions import ready_line
from pd.launch.cluster_file import load_cluster

HOSTS = """
[[hosts]]
ssh = "a"
advertise_host = "10.0.0.1"
roles = ["router", "prefill"]

[[hosts]]
ssh = "b"
advertise_host = "10.0.0.2"
roles = ["decode", "decode"]
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "cluster.toml").write_bytes(text.encode(encoding))
        return load_cluster(tmp_path / "cluster.toml")

    return load


def members(cluster):
    return {member.name: member for _, member in cluster.members()}


def test_every_process_has_a_name_and_fixed_ports(load):
    assert {name: [port.number for port in member.ports] for name, member in members(load(HOSTS)).items()} == {
        "router-0": [8000, 8001],
        "prefill-0": [8100],
        "decode-0": [8100, 8200, 8201, 8202],
        "decode-1": [8101, 8203, 8204, 8205],
    }


def test_each_rank_of_a_decode_node_has_its_own_ports(load):
    found = members(load(f"decode_tp = 2\nprefill_tp = 4\n{HOSTS}"))
    assert [port.number for port in found["decode-1"].ports] == [8101, *range(8206, 8212)]
    assert [port.number for port in found["prefill-0"].ports] == [8100]
    assert found["prefill-0"].settings(NodeSettings).prefill_tp == 4


def test_a_node_binds_the_address_that_it_advertises_and_dials_every_router(load):
    second = '[[hosts]]\nssh = "c"\nroles = ["router"]\ncluster_host = "10.0.0.3"\ncontrol_port = 9001'
    node = members(load(HOSTS + second))["decode-1"].settings(NodeSettings)
    assert (node.cluster_host, node.advertise_host, node.host_nodes) == ("10.0.0.2", "10.0.0.2", 2)
    assert node.router == "10.0.0.1:8001,10.0.0.3:9001"


@pytest.mark.parametrize("bound", ["0.0.0.0", "192.168.0.2"])
def test_a_host_behind_nat_binds_its_cluster_host_and_advertises_another_address(load, bound):
    node = members(load(f"{HOSTS}cluster_host = '{bound}'"))["decode-0"].settings(NodeSettings)
    assert (node.cluster_host, node.advertise_host) == (bound, "10.0.0.2")


@pytest.mark.parametrize(("top", "http"), [("", "127.0.0.1"), ("host = '0.0.0.0'", "0.0.0.0")])
def test_http_is_on_loopback_unless_the_file_says_otherwise(load, top, http):
    found = members(load(f"{top}{HOSTS}cluster_host = '10.0.0.2'"))
    assert {member.variables["PD_HOST"] for member in found.values()} == {http}
    assert [port.bind for port in found["router-0"].ports] == [http, "10.0.0.1"]
    assert [port.bind for port in found["decode-0"].ports] == [http, *["10.0.0.2"] * 3]


READY_LINES = [
    ("", 'http://127.0.0.1:8000/v1 on a, for that host alone; .* put host = "0.0.0.0" and an api_key'),
    ("api_key = 'k'", 'for that host alone; to let others in, put host = "0.0.0.0" at the top of the file$'),
    ("host = '0.0.0.0'", "http://10.0.0.1:8000/v1, for anyone who can reach it, as there is no api_key$"),
    ("host = '0.0.0.0'\napi_key = 'k'", "^ready at http://10.0.0.1:8000/v1$"),
]


@pytest.mark.parametrize(("top", "pattern"), READY_LINES)
def test_the_ready_line_says_where_the_api_is_and_who_can_reach_it(load, top, pattern):
    [(host, router)] = load(top + HOSTS).members("router")
    assert re.search(pattern, ready_line(host, router.settings(RouterSettings)))


def test_a_host_overrides_the_top_and_no_variable_overrides_either(load, monkeypatch):
    monkeypatch.setenv("PD_THREADS", "7")
    monkeypatch.setenv("PD_PORT", "7")
    found = members(load(f"threads = 2\n{HOSTS}threads = 3"))
    assert [found[name].settings(NodeSettings).threads for name in ("prefill-0", "decode-0")] == [2, 3]
    assert found["router-0"].settings(RouterSettings).port == 8000


def test_paths_are_the_hosts_own_but_for_the_secret(load, tmp_path):
    cluster = load(f'cache_dir = "~/fast"\nsecret_file = "key"\n{HOSTS}')
    variables = members(cluster)["decode-0"].variables
    assert (variables["PD_CACHE_DIR"], variables["PD_SECRET_FILE"]) == ("~/fast", "")
    assert cluster.secret_file == tmp_path / "key"


def test_a_file_in_utf_16_is_refused_with_the_remedy(load):
    with pytest.raises(StartupError, match=r"is not UTF-8.*save it as UTF-8"):
        load(HOSTS, "utf-16")


def test_a_byte_order_mark_and_crlf_change_nothing(load):
    text = f'chat_template = """one\ntwo"""\n{HOSTS}'
    assert load(text.replace("\n", "\r\n"), "utf-8-sig") == load(text)


MISTAKES = [
    (f"modle = 'x'\n{HOSTS}", "modle is an unknown key; the nearest is 'model'"),
    (HOSTS.replace('roles = ["d', 'role = ["d'), "role of host 2 is an unknown key; the nearest is 'roles'"),
    (HOSTS.replace("hosts]]", "host]]"), "the nearest table is [[hosts]]"),
    (HOSTS.replace('"prefill"', '"prefil"'), "roles of host 1 is 'prefil', but it should be 'router', 'prefill' or"),
    (f"{HOSTS}dtype = 'bf16'", "the nearest is 'bfloat16'"),
    (f"port = 'eighty'\n{HOSTS}", "port is 'eighty', but it should be a valid integer"),
    (f"{HOSTS}threads = true", "threads of host 2 is true, but it is not a switch"),
    (f"ssh_options = '-v'\n{HOSTS}", "ssh_options is '-v', but it should be a valid list"),
    (f"api_key = ['hunter2', 3]\n{HOSTS}", "api_key is given, but"),
    (f"secret = 'hunter2'\n{HOSTS}", "secret cannot be set"),
    (f"{HOSTS}api_key = 'hunter2'", "api_key of host 2 belongs above the first [[hosts]]"),
    (f"{HOSTS}port = 9000", "port of host 2 is for none of that host's roles"),
    (f"kv-port = 1\nkv_port = 2\n{HOSTS}", "kv_port is set twice"),
    (f'model = "a\\u0000"\n{HOSTS}', "model has a NUL character"),
    (f"port = 8002\nrouter_workers = 2\n{HOSTS}", "control_port of router-0 and port of router-0 are both 8002"),
    (f"port = 8001\n{HOSTS}", "control_port of router-0 and port of router-0 are both 8001 on 10.0.0.1"),
    (f"{HOSTS}status_port = 8202", "are both 8202 on 10.0.0.2; the nearest free port is 8199"),
    (HOSTS.replace("10.0.0.2", "10.0.0.1"), "status_port of decode-0 and status_port of prefill-0 are both 8100"),
    (f"{HOSTS}local_ranks = 1", "local_ranks of host 2 cannot be set: pd launch starts all of a node's ranks on one"),
    (f"port = 0\n{HOSTS}", "gives router-0 port 0"),
    (f"{HOSTS}kv_port = 65533", "gives decode-1 port 65536"),
    (HOSTS.replace('ssh = "b"', ""), "ssh of host 2 is missing"),
    (HOSTS.replace('ssh = "b"', 'ssh = "a"'), "ssh of host 2 names an earlier host again"),
    (HOSTS.replace('ssh = "b"', 'ssh = "me@b:2222"'), "ssh of host 2 has a port"),
    (HOSTS.replace('"decode"', '"prefill"'), "roles should have 'decode' on at least one host"),
    (f"{HOSTS}speculate = 'draft'", 'speculate = "draft" of host 2 needs draft_model'),
    (f"offload_dir = '/fast'\n{HOSTS}offload = true", "offload_dir of host 1 needs offload"),
    (f"{HOSTS}transport = 'tcp'\nnic = 'a'", 'nic of host 2 needs transport = "auto" or "ucx"'),
    (f"{HOSTS}compress_above = 999\ncompress_model = 'm'", "compress_above of host 2 is for prefill nodes"),
    ('hosts = ["a", "b"]', "hosts should be one or more [[hosts]] tables"),
    ("model = ", "is not valid TOML"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_with_its_file_and_key(load, tmp_path, text, message):
    with pytest.raises(StartupError) as caught:
        load(text)
    assert str(caught.value).startswith(str(tmp_path / "cluster.toml"))
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_the_example_reads(load):
    example = (Path(__file__).parents[3] / "deploy/cluster.toml").read_text()
    for address in ("10.0.0.1", "10.0.0.2"):  # so that ssh need not be asked
        example = example.replace(f'ssh = "{address}"', f'advertise_host = "{address}"\nssh = "{address}"')
    assert list(members(load(example))) == ["router-0", "prefill-0", "decode-0", "decode-1", "decode-2"]
