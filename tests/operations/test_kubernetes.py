"""The manifests as kubectl renders them: against Kubernetes' schemas, against the settings, and run as processes."""

import base64
import secrets
import shutil
import signal
import subprocess
import urllib.request

import kubernetes_validate
import pytest
import yaml

from pd.config.settings import KV_PORTS
from tests.deploy.containers import Container
from tests.deploy.files import DEPLOY, instruction, needs, settings_of
from tests.deploy.network import PROGRAMS, Network
from tests.support.processes import START_WAIT_S, Cluster, tokens_of, wait_until

pytestmark = [pytest.mark.operations, needs("kubectl")]
needs_hosts = needs(*PROGRAMS, root=True)

ROLES = ("router", "prefill", "decode")
PROMPT = list(range(1, 200))
SERVICE_ADDRESS = "192.0.2.250"
SECRET_LINE = f"PD_SECRET={secrets.token_hex(32)}\n"


def kustomize(directory, variant, secret_lines):
    shutil.copytree(DEPLOY / "kubernetes", directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("secrets.env"))
    if secret_lines is not None:
        (directory / "base/secrets.env").write_text(secret_lines)
    return subprocess.run(["kubectl", "kustomize", directory / variant], capture_output=True, text=True, timeout=60)


class Manifests:
    def __init__(self, directory, variant="base", secret_lines=SECRET_LINE):
        result = kustomize(directory, variant, secret_lines)
        assert (result.returncode, result.stderr) == (0, "")
        self.objects = list(yaml.safe_load_all(result.stdout))

    def of_kind(self, kind):
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] == kind}

    def pod(self, role):
        return self.of_kind("Deployment")[f"pd-{role}"]["spec"]["template"]

    def container(self, role):
        [container] = self.pod(role)["spec"]["containers"]
        return container

    def ports(self, role):
        return {port["name"]: port["containerPort"] for port in self.container(role)["ports"]}

    def selected(self, labels):
        return [role for role in ROLES if labels.items() <= self.pod(role)["metadata"]["labels"].items()]

    def variables(self, role, name):
        found = self._service_links()
        for source in self.container(role)["envFrom"]:
            if "configMapRef" in source:
                found |= self.of_kind("ConfigMap")[source["configMapRef"]["name"]]["data"]
            else:
                data = self.of_kind("Secret")[source["secretRef"]["name"]]["data"]
                found |= {key: base64.b64decode(value).decode() for key, value in data.items()}
        fields = {"metadata.name": name}
        return found | {
            each["name"]: fields[each["valueFrom"]["fieldRef"]["fieldPath"]] for each in self.container(role)["env"]
        }

    def settings(self, role):
        return settings_of(self.container(role)["args"], self.variables(role, f"pd-{role}-0"))

    def _service_links(self):
        """What the kubelet tells every pod of each Service that has an address."""
        links = {}
        for name, service in self.of_kind("Service").items():
            if service["spec"].get("clusterIP") != "None":
                prefix, port = name.upper().replace("-", "_"), service["spec"]["ports"][0]["port"]
                links[f"{prefix}_SERVICE_HOST"], links[f"{prefix}_SERVICE_PORT"] = SERVICE_ADDRESS, str(port)
                links[f"{prefix}_PORT"] = links[f"{prefix}_PORT_{port}_TCP"] = f"tcp://{SERVICE_ADDRESS}:{port}"
        return links


@pytest.fixture(scope="module", params=["base", "gpu-rdma"])
def manifests(request, tmp_path_factory):
    return Manifests(tmp_path_factory.mktemp("manifests"), request.param)


@pytest.mark.parametrize("version", ["1.27", "1.36"])
def test_every_object_fits_the_schemas(manifests, version):
    kinds = {each["kind"] for each in manifests.objects}
    assert kinds == {"ConfigMap", "Secret", "Service", "Deployment", "PodDisruptionBudget"}
    for each in manifests.objects:
        assert kubernetes_validate.validate(each, version, strict=True) == version


@pytest.mark.parametrize("mistake", [{"readynessProbe": {}}, {"args": ["decode", "--status-port", 8000]}])
def test_the_schemas_catch_a_mistake(tmp_path, mistake):
    manifests = Manifests(tmp_path)
    manifests.container("decode").update(mistake)

    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests.of_kind("Deployment")["pd-decode"], "1.36", strict=True)


def test_nothing_renders_without_a_secret(tmp_path):
    result = kustomize(tmp_path, "base", None)
    assert result.returncode != 0 and "secrets.env" in result.stderr


def test_the_ports_are_those_of_the_settings(manifests):
    router, prefill, decode = map(manifests.settings, ROLES)
    assert manifests.variables("router", "any")["PD_PORT"].startswith("tcp://")

    assert manifests.ports("router") == {"http": router.port, "control": router.control_port}
    assert manifests.ports("prefill") == {"http": prefill.status_port}
    others = manifests.ports("decode")
    assert others.pop("http") == decode.status_port
    assert sorted(others.values()) == list(range(decode.kv_port, decode.kv_port + KV_PORTS))
    for role in ROLES:
        assert (
            int(manifests.pod(role)["metadata"]["annotations"]["prometheus.io/port"]) == manifests.ports(role)["http"]
        )


def test_the_services_lead_to_the_routers(manifests):
    services = {name: service["spec"] for name, service in manifests.of_kind("Service").items()}
    for service in services.values():
        [port] = service["ports"]
        assert manifests.selected(service["selector"]) == ["router"]
        assert manifests.ports("router")[port["targetPort"]] == port["port"]

    assert not services["pd"].get("publishNotReadyAddresses")
    assert services["pd-routers"]["clusterIP"] == "None" and services["pd-routers"]["publishNotReadyAddresses"]


def test_each_role_has_a_budget_and_time_to_drain(manifests):
    for role in ROLES:
        budget = manifests.of_kind("PodDisruptionBudget")[f"pd-{role}"]["spec"]
        assert manifests.selected(budget["selector"]["matchLabels"]) == [role]

        pause_s = (
            int(manifests.container(role)["lifecycle"]["preStop"]["exec"]["command"][1]) if role == "router" else 0
        )
        grace_s = manifests.pod(role)["spec"]["terminationGracePeriodSeconds"]
        assert grace_s > pause_s + manifests.settings(role).drain_timeout


def test_the_overlay_gives_devices_and_root_to_nodes_alone(tmp_path):
    manifests = Manifests(tmp_path, "gpu-rdma")
    users = [manifests.pod(role)["spec"]["securityContext"]["runAsUser"] for role in ROLES]
    limits = [set(manifests.container(role)["resources"]["limits"]) - {"cpu", "memory"} for role in ROLES]

    assert users == [int(instruction("USER").partition(":")[0]), 0, 0]
    assert limits == [set(), *[{"nvidia.com/gpu", "rdma/hca_shared_devices_a"}] * 2]
    assert manifests.settings("decode").transport == "ucx"


class Kubelet:
    """Runs pods, probes them, and publishes them under the names of headless Services."""

    def __init__(self, manifests, network, model, cache, scratch):
        self._manifests, self._network, self._folders = manifests, network, (cache, scratch)
        self._model = model
        self._roles = {}

    def start(self, role):
        name = f"pd-{role}-{len(self._roles)}"
        variables = self._manifests.variables(role, name)
        variables |= {"PD_MODEL": str(self._model), "PD_KV_TOKENS": "8192", "PD_THREADS": "1"}
        pod = Container(self._network, name, self._manifests.container(role)["args"], variables, *self._folders)
        self._roles[pod] = role
        wait_until(lambda: self.passes(pod, "startupProbe") or pod.process.popen.poll() is not None, START_WAIT_S)
        return pod

    def passes(self, pod, probe):
        request = self._manifests.container(self._roles[pod])[probe]["httpGet"]
        return self._answers(self._url(pod, request["port"]) + request["path"])

    def can_be_scraped(self, pod):
        notes = self._manifests.pod(self._roles[pod])["metadata"]["annotations"]
        return self._answers(f"http://{pod.address}:{notes['prometheus.io/port']}{notes['prometheus.io/path']}")

    def wait_until_ready(self, *pods):
        wait_until(lambda: all(self.passes(pod, "readinessProbe") for pod in pods), START_WAIT_S)

    def publish(self):
        services = {name: each["spec"] for name, each in self._manifests.of_kind("Service").items()}
        self._network.publish(
            {name: self._endpoints(service) for name, service in services.items() if service.get("clusterIP") == "None"}
        )

    def client(self, router):
        return Cluster(self._url(router, "http"), self._model)

    def _endpoints(self, service):
        roles = self._manifests.selected(service["selector"])
        pods = [pod for pod, role in self._roles.items() if role in roles and pod.process.popen.poll() is None]
        return [pod for pod in pods if service.get("publishNotReadyAddresses") or self.passes(pod, "readinessProbe")]

    def _url(self, pod, port):
        return f"http://{pod.address}:{self._manifests.ports(self._roles[pod])[port]}"

    def _answers(self, url):
        try:
            with urllib.request.urlopen(url, timeout=10):
                return True
        except OSError:
            return False


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


@needs_hosts
@pytest.mark.timeout(600)  # It may be the first to compile the kernels.
def test_the_pods_find_each_other_serve_and_drain(network, tiny, cache, tmp_path):
    kubelet = Kubelet(Manifests(tmp_path), network, tiny, cache, tmp_path)
    prefill, *decoders = nodes = [kubelet.start(role) for role in ("prefill", "decode", "decode")]
    old_router = kubelet.start("router")
    for pod in (old_router, *nodes):
        assert kubelet.passes(pod, "livenessProbe") and not kubelet.passes(pod, "readinessProbe")

    kubelet.publish()
    kubelet.wait_until_ready(old_router, *nodes)
    old = kubelet.client(old_router)
    assert {node["id"] for node in old.nodes()} == {pod.name for pod in nodes}
    expected = old.complete(PROMPT, 3000)
    wait_until(lambda: old.total("kv_bytes_received", "decode"))

    # The router is replaced in mid-stream.
    new_router = kubelet.start("router")
    kubelet.publish()
    new = kubelet.client(new_router)
    wait_until(lambda: len(new.nodes()) == 3)
    stream = old.stream(PROMPT, 3000)
    first = next(stream)
    old_router.terminate()
    assert tokens_of([first, *stream]) == expected
    assert old_router.exit_status() == 0
    kubelet.publish()

    # So is the node that decodes.
    new.wait_until_idle()
    stream = new.stream(PROMPT, 3000)
    first = next(stream)
    [busy] = wait_until(lambda: [node["id"] for node in new.nodes("decode") if node["requests"]])
    leaving, staying = sorted(decoders, key=lambda pod: pod.name != busy)
    leaving.terminate()
    assert tokens_of([first, *stream]) == expected
    assert leaving.exit_status() == 0
    for pod in (new_router, prefill, staying):
        assert kubelet.passes(pod, "readinessProbe") and kubelet.can_be_scraped(pod)


@needs_hosts
def test_a_pod_that_is_still_loading_stops_on_sigterm(network, tiny, tmp_path):
    """With an empty cache it has every kernel to compile."""
    pod = Kubelet(Manifests(tmp_path), network, tiny, tmp_path, tmp_path).start("decode")
    pod.terminate()
    assert pod.exit_status() == 128 + signal.SIGTERM


@needs_hosts
@pytest.mark.parametrize("role", ROLES)
def test_a_pod_refuses_an_empty_secret(network, tiny, cache, tmp_path, role):
    manifests = Manifests(tmp_path, secret_lines="PD_SECRET=\n")
    pod = Kubelet(manifests, network, tiny, cache, tmp_path).start(role)

    assert pod.exit_status() == 1
    assert "needs a secret" in pod.process.log
