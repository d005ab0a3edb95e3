"""A router's logic, with a clock and nodes that the test plays."""

from collections import Counter, defaultdict

from pd.config.settings import RoutingSettings
from router.cluster.control_plane import ControlPlane
from router.cluster.request import Request
from router.errors import RequestError
from wire.control import Delivery
from wire.kv.layout import LAYOUT_VERSION, Layout, Plane
from wire.messages import (
    Heartbeat,
    Hello,
    NodeStats,
    Reserve,
    Reserved,
    RouterHeartbeat,
    SamplingParams,
    TenancyId,
    Token,
    Tokens,
    TransferTarget,
)
from wire.token_outputs import TokenOutput, pack_outputs

PAGE = 4
TENANCY_ID = TenancyId("incarnation", 0, 1)


def layout(dtype="bfloat16"):
    return Layout(planes=(Plane(name="keys", layers=(0,), dtype=dtype, heads=1, head_bytes=2),), page_tokens=PAGE)


def hello(name, **changes):
    """Returns a node's Hello. The name must start with the role, as in `decode-1`."""
    role = name.partition("-")[0]
    target = TransferTarget(control=f"{name}:1", key="", endpoints=(), layout=layout()) if role == "decode" else None
    fields = {
        "layout_version": LAYOUT_VERSION,
        "role": role,
        "node": name,
        "incarnation": name,
        "config_digest": "config",
        "fingerprint": "weights",
        "arithmetic_id": "arithmetic",
        "profile": "llama",
        "engine": "pd",
        "capabilities": {"seed": True, "exact": True},
        "layout": layout(),
        "pages_total": 100,
        "max_requests": 16,
        "transports": ("tcp",),
        "target": target,
        "host": "host",
        "pid": 1,
        "url": "",
    }
    return Hello(**fields | changes)


class RouterHarness:
    """A real `ControlPlane` on a fake clock. The test plays its nodes and clients, and reads what they were sent."""

    def __init__(self, **settings):
        self.now = 0.0
        self.events = defaultdict(list)
        self.requests = {}
        self.disconnected = set()
        self.silent = set()
        self._mail = defaultdict(list)
        self._hint_sequences = Counter()
        self.cluster = ControlPlane(RoutingSettings(**{"local_prefill_below": 0} | settings), "config", self._send)

    def _send(self, peer, message):
        self._mail[peer.decode()].append(message)
        return Delivery.DISCONNECTED if peer.decode() in self.disconnected else Delivery.QUEUED

    def mail(self, name, heartbeats=False):
        """Returns what the router has sent the node since the last call: its commands, or else its heartbeats."""
        return [message for message in self._mail.pop(name, []) if isinstance(message, RouterHeartbeat) == heartbeats]

    def reserves(self, name="decode"):
        return [message for message in self.mail(name) if isinstance(message, Reserve)]

    def states(self):
        return {node.hello.node: node.state for node in self.cluster.registry.listed()}

    def say(self, name, message):
        self.cluster.receive(name.encode(), message, self.now)

    def join(self, name, **changes):
        self.say(name, hello(name, **changes))
        [answer] = self.mail(name)[:1]
        return answer

    def heartbeat(self, name, *attempts, prefixes=(), **stats):
        """Delivers a node's heartbeat, which lists these attempts and adds these prefix hints."""
        node_stats = NodeStats(**{"requests": len(attempts)} | stats)
        hints = {"hint_sequence": self._hint_sequences[name], "prefixes_added": tuple(prefixes)}
        self._hint_sequences[name] += 1
        self.say(name, Heartbeat(stats=node_stats, attempts=attempts, **hints))

    def wait(self, seconds):
        """Advances the clock. The router ticks twice a second, and hears from each node that is not in `silent`."""
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + 0.5)
            for name in {peer.decode() for peer in self.cluster.registry.nodes} - self.silent:
                self.say(
                    name, Tokens(requests=(), attempt_numbers=(), first_indices=(), counts=(), ids=(), logprobs=())
                )
            self.cluster.tick(self.now)

    def request(self, name, prompt_tokens=10, max_tokens=4, open_ended=False, **fields):
        sampling = SamplingParams(seed=0, max_tokens=max_tokens)
        request = Request(name, tuple(range(prompt_tokens)), sampling, open_ended, self.events[name].append, **fields)
        self.requests[name] = request
        return request

    def submit(self, name, *sizes, **fields):
        request = self.request(name, *sizes, **fields)
        self.cluster.dispatcher.submit(request, self.now)
        return request

    def submit_list(self, name, prompts, num_later_choices=0, **fields):
        """Submits the prompts of one reply, as `name-0`, `name-1` and so on. Returns their group."""
        requests = [self.request(f"{name}-{index}", **fields) for index in range(prompts)]
        return self.cluster.dispatcher.submit_group(requests, self.now, num_later_choices)

    def grant(self, name, reserve, needs_transfer=False):
        """Answers a Reserve with a lease."""
        self.say(
            name,
            Reserved(attempt=reserve.attempt, tenancy_id=TENANCY_ID, cached_tokens=0, needs_transfer=needs_transfer),
        )

    def generate(self, name, attempt, index, token, finish=None):
        output = TokenOutput(attempt=attempt, first_index=index, tokens=(Token(id=token, logprob=0),), finish=finish)
        self.say(name, pack_outputs([output]))

    def tokens(self, request):
        return [token for event in self.events[request] for token in getattr(event, "tokens", ())]

    def errors(self, request):
        return [(event.status, event.code) for event in self.events[request] if isinstance(event, RequestError)]
