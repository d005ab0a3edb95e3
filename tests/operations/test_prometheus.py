"""deploy/monitoring, against promtool and a real Prometheus that scrapes a real cluster."""

import json
import math
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.support.processes import Process, fetch, free_port, serve, wait_until

pytestmark = [
    pytest.mark.operations,
    pytest.mark.skipif(not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"),
]

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"
RULES = [rule for group in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]

# Two hours in promtool's notation, a sample a minute. It has a restart, a lost node, a burst and careless clients.
HEALTHY = {
    "up": "1x60 0 1x60",
    "pd_queued_requests": "0x120",
    'pd_router_worker_up{worker="1"}': "1x60 0 1x60",
    "pd_exact": "1x90 0x30",
    'pd_nodes{role="prefill",state="ready"}': "1x60 0 1x60",
    'pd_nodes{role="decode",state="ready"}': "1x60 0 1x60",
    'pd_nodes{role="decode",state="draining"}': "0x120",
    "pd_nodes_lost_total": "0x60 1x60",
    'pd_requests_total{outcome="finished"}': "0+600x120",
    'pd_rejections_total{reason="too_long"}': "0+100x120",
    'pd_rejections_total{reason="engine_error"}': "0+1x120",
    'pd_rejections_total{reason="pool_full"}': "0x60 20x60",
    'pd_rejections_total{reason="prompt_crashes_nodes"}': "0x120",
    'pd_bottleneck{pool="prefill"}': "0x60 1x10 0x50",
    'pd_first_token_seconds_bucket{le="1.0"}': "0+590x120",
    'pd_first_token_seconds_bucket{le="60.0"}': "0+600x120",
    'pd_first_token_seconds_bucket{le="+Inf"}': "0+600x120",
    'pd_token_gap_seconds_bucket{le="0.1"}': "0+590x120",
    'pd_token_gap_seconds_bucket{le="1.0"}': "0+600x120",
    'pd_token_gap_seconds_bucket{le="+Inf"}': "0+600x120",
    'pd_node_routers{role="decode"}': "1x60 0 1x60",
    'pd_node_preemptions_total{role="decode"}': "0x60 30x60",
    'pd_bad_checksums_total{role="decode"}': "0x120",
}
FAULTS = {
    "PdNoRouter": {"pd_queued_requests": "0x60 stale"},
    "PdNoDecodeNode": {'pd_nodes{role="decode",state="ready"}': "1x60 0x60"},
    "PdRequestsFailing": {'pd_rejections_total{reason="engine_error"}': "0+12x120"},
    "PdBadChecksums": {'pd_bad_checksums_total{role="decode"}': "0x60 1x60"},
    "PdTargetDown": {"up": "1x60 0x60"},
    "PdRouterWorkerDown": {'pd_router_worker_up{worker="1"}': "1x60 0x60"},
    "PdNoPrefillNode": {'pd_nodes{role="prefill",state="ready"}': "1x60 0x60"},
    "PdNodeWithoutRouter": {'pd_node_routers{role="decode"}': "0x120"},
    "PdNodesKeepDying": {"pd_nodes_lost_total": "0x60 1x10 2x10 3x40"},
    "PdPromptCrashesNodes": {'pd_rejections_total{reason="prompt_crashes_nodes"}': "0x60 1x60"},
    "PdPoolFull": {'pd_rejections_total{reason="pool_full"}': "0+1x120"},
    "PdPreempting": {'pd_node_preemptions_total{role="decode"}': "0+2x120"},
    "PdBottleneck": {'pd_bottleneck{pool="prefill"}': "0x60 1x60"},
    "PdSlowFirstToken": {'pd_first_token_seconds_bucket{le="1.0"}': "0+500x120"},
    "PdSlowTokens": {'pd_token_gap_seconds_bucket{le="0.1"}': "0+500x120"},
    "PdNotExact": {"pd_exact": "1x30 0x90"},
}


def promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def expect_alerts(directory, series, names):
    """These alerts, and no others, fire at some time in the two hours."""

    def in_job(selector):
        name, _, labels = selector.removesuffix("}").partition("{")
        return f'{name}{{job="pd",instance="a:1",{labels}}}'

    fired = {
        "expr": 'max by (alertname) (max_over_time(ALERTS{alertstate="firing"}[2h]))',
        "eval_time": "2h",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
    }
    inputs = [{"series": in_job(selector), "values": values} for selector, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [fired]}
    (directory / "case.yml").write_text(
        yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [case]})
    )
    promtool("test", "rules", directory / "case.yml")


def test_promtool_accepts_the_example_and_its_rules():
    promtool("check", "config", MONITORING / "prometheus.yml")
    promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yml")


def test_passing_troubles_fire_nothing(tmp_path):
    expect_alerts(tmp_path, HEALTHY, [])


def test_a_cluster_that_never_had_prefill_nodes_or_exactness_fires_nothing(tmp_path):
    expect_alerts(tmp_path, HEALTHY | {'pd_nodes{role="prefill",state="ready"}': "0x120", "pd_exact": "0x120"}, [])


@pytest.mark.parametrize("name", [rule["alert"] for rule in RULES])
def test_a_fault_fires_its_alert_and_no_other(tmp_path, name):
    expect_alerts(tmp_path, HEALTHY | FAULTS[name], [name])


def test_each_alert_points_to_its_own_section():
    sections = re.findall(r"^## (.+)", (ROOT / "docs/operating/alerts.md").read_text(), re.MULTILINE)
    assert [(rule["alert"], rule["annotations"]["runbook"]) for rule in RULES] == [
        (section, f"docs/operating/alerts.md#{section.lower()}") for section in sections
    ]


class Prometheus:
    def __init__(self, url):
        self.url = url

    def get(self, route, **parameters):
        status, _, body = fetch(f"{self.url}/api/v1/{route}?{urllib.parse.urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return body["data"]

    def values(self, query):
        """With the dashboard's variables filled in, as Grafana does it."""
        query = query.replace("$__rate_interval", "5m").replace("$job", "pd")
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]


@pytest.fixture(scope="module")
def cluster(tiny):
    with serve(tiny, kv_tokens=8192, threads=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def urls(cluster):
    return [cluster.url, *(node["url"] for node in cluster.nodes())]


@pytest.fixture(scope="module")
def prometheus(cluster, urls, tmp_path_factory):
    """The example, with this cluster's ports and a faster clock. It has seen the cluster before and after requests."""
    directory = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [url.removeprefix("http://") for url in urls]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "alerts.yml", directory)

    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with Process(["prometheus", *flags], cwd=directory) as process:
        process.expect("Server is ready")
        prometheus = Prometheus(f"http://{address}")
        wait_until(lambda: prometheus.values("up") == [1, 1, 1], 120)

        for first in (1, 2, 3):
            cluster.complete([first, *range(99)], 8)
        cluster.wait_until_idle()
        [now] = prometheus.values("vector(time())")
        wait_until(lambda: min(prometheus.values("timestamp(up)")) > now + 1)
        yield prometheus


@pytest.mark.usefixtures("prometheus")
def test_promtool_accepts_the_metrics_of_every_process(urls):
    for url in urls:
        with urllib.request.urlopen(f"{url}/metrics", timeout=30) as response:
            promtool("check", "metrics", text=response.read().decode())


def test_prometheus_counts_what_was_asked(prometheus):
    assert prometheus.values('pd_requests_total{outcome="finished"}') == [3]
    assert prometheus.values('pd_tokens_total{kind="prompt"}') == [3 * 100]
    assert prometheus.values('sum(pd_node_tokens_total{kind="generated"})') == [3 * 8]


def test_every_query_of_the_dashboard_returns_numbers(prometheus):
    assert QUERIES
    assert [query for query in QUERIES if not any(map(math.isfinite, prometheus.values(query)))] == []


def test_the_dashboard_finds_the_job(prometheus):
    [variable] = [variable for variable in DASHBOARD["templating"]["list"] if variable["name"] == "job"]
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": selector}) == ["pd"]


def test_rules_and_dashboard_name_only_metrics_and_labels_that_the_cluster_has(prometheus):
    selectors = set()
    for query in [*QUERIES, *(rule["expr"] for rule in RULES)]:
        for name, matchers in re.findall(r"(pd_\w+)(\{[^}]*\})?", query):
            selectors.add(name)
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                selectors |= {f'{name}{{{label}="{value}"}}' for value in values.split("|")}

    assert 'pd_rejections_total{reason="engine_error"}' in selectors
    assert [selector for selector in selectors if not prometheus.values(selector)] == []


def test_every_rule_runs_and_none_fires(prometheus):
    def rules():
        return [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]

    wait_until(lambda: [rule["health"] for rule in rules()] == ["ok"] * len(RULES))
    assert [rule["name"] for rule in rules() if rule["state"] == "firing"] == []
