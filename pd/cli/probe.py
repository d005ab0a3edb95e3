"""`pd probe` tests the capabilities that a router claims, with real requests.

A capability that has no test, such as speculation or offload, is reported as not tried.
"""

import json
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pd.cli.admin import RouterErrorResponse, RouterHttpClient
from pd.config.settings import StatusSettings
from pd.errors import StartupError

Json = dict[str, Any]

_PROMPT = "Once upon a time"
_NEUTRAL = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_HELLO = [{"role": "user", "content": "Hello"}]
_PAINT_PARAMETERS = {
    "type": "object",
    "properties": {"colour": {"enum": ["red"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": _PAINT_PARAMETERS}}]


def probe(settings: StatusSettings) -> None:
    """Prints a table of the router's capabilities and their tests. Raises StartupError if any has failed."""
    router = RouterHttpClient(settings)
    try:
        claims = router.request("/capabilities")["capabilities"]
        tests = CapabilityTests(router)
    except (RouterErrorResponse, LookupError, TypeError) as error:
        raise router.not_a_router_error() from error
    if not any(node["role"] == "decode" and node["state"] == "ready" for node in router.pool_status().nodes):
        raise StartupError(f"{router.url} has no decode node that is ready")

    failed = []
    print(f"{'capability':<20}{'claimed':<10}trial")
    for name, is_claimed in claims.items():
        verdict = tests.run(name) if is_claimed else ""
        print(f"{ascii(name)[1:-1]:<20}{'yes' if is_claimed else 'no':<10}{verdict}".rstrip(), flush=True)
        if verdict.startswith("FAILED"):
            failed.append(name)
    if failed:
        raise StartupError(f"the cluster claims what it cannot do: {', '.join(failed)}")


class CapabilityTests:
    """Tests a router's capabilities. Each `_try_` method is named for one, and returns True if it works."""

    def __init__(self, router: RouterHttpClient) -> None:
        self._router = router
        self._end_tokens = router.request("/v1/models")["data"][0]["eos_token_ids"]
        self._token_a = router.request("/tokenize", {"prompt": "the a"})["tokens"][-1]
        self._token_b = router.request("/tokenize", {"prompt": "the b"})["tokens"][-1]

    def run(self, name: str) -> str:
        """Tests one capability, and returns the verdict for the table."""
        trial = getattr(self, f"_try_{name}", None)
        if trial is None:
            return "not tried: this version of pd has no trial for it"
        try:
            return "passed" if trial() else "FAILED"
        except (RouterErrorResponse, LookupError, TypeError, ValueError) as error:
            return f"FAILED: {error}"

    def _complete(self, **fields: Any) -> Any:
        """Requests a completion. The default temperature is so high that the likeliest token is not always sampled."""
        usual = {"prompt": _PROMPT, "max_tokens": 16, "temperature": 2, "seed": 1, "ignore_eos": True, "logprobs": 5}
        return self._router.request("/v1/completions", _NEUTRAL | usual | {"return_tokens_as_token_ids": True} | fields)

    def _choice(self, **fields: Any) -> Any:
        return self._complete(**fields)["choices"][0]

    def _tokens(self, **fields: Any) -> list[int]:
        return [int(name.removeprefix("token_id:")) for name in self._choice(**fields)["logprobs"]["tokens"]]

    def _is_greedy(self, **fields: Any) -> bool:
        logprobs = self._choice(**fields)["logprobs"]
        pairs = zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return all(sampled == max(others.values()) for sampled, others in pairs)

    def _makes_greedy(self, **fields: Any) -> bool:
        """True if sampling is greedy with these fields, and not without them."""
        return self._is_greedy(**fields) and not self._is_greedy()

    def _chat(self, **fields: Any) -> Any:
        return self._router.request("/v1/chat/completions", {"messages": _HELLO, "max_tokens": 4} | fields)

    def _cached_tokens(self, prompt: str, **fields: Any) -> int:
        usage = self._complete(prompt=prompt, max_tokens=1, **fields)["usage"]
        return int(usage["prompt_tokens_details"]["cached_tokens"])

    def _try_temperature(self) -> bool:
        return self._makes_greedy(temperature=0)

    def _try_top_k(self) -> bool:
        return self._makes_greedy(top_k=1)

    def _try_top_p(self) -> bool:
        return self._makes_greedy(top_p=1e-9)

    def _try_min_p(self) -> bool:
        return self._makes_greedy(min_p=1)

    def _try_seed(self) -> bool:
        return self._tokens(max_tokens=4) == self._tokens(max_tokens=4) != self._tokens(max_tokens=4, seed=2)

    def _try_exact(self) -> bool:
        """Checks batch invariance: concurrent requests get the same replies as they do alone."""
        prompt = secrets.token_hex(32)
        with ThreadPoolExecutor(4) as clients:
            concurrent = list(clients.map(lambda seed: self._choice(prompt=prompt, seed=seed), range(4)))
        return concurrent == [self._choice(prompt=prompt, seed=seed) for seed in range(4)]

    def _try_logprobs(self) -> bool:
        rows = self._choice()["logprobs"]["top_logprobs"]
        return len(rows) == 16 and all(len(row) >= 5 and 0 < sum(map(math.exp, row.values())) < 1.001 for row in rows)

    def _try_prompt_logprobs(self) -> bool:
        prompt = [self._token_a, self._token_b]
        first = self._choice(prompt=prompt, max_tokens=1)["logprobs"]
        longer = [*prompt, int(first["tokens"][0].removeprefix("token_id:"))]
        scores = self._choice(prompt=longer, echo=True, max_tokens=1)["logprobs"]["token_logprobs"]
        return math.isclose(scores[2], first["token_logprobs"][0], abs_tol=0.25)

    def _try_logit_bias(self) -> bool:
        return set(self._tokens(logit_bias={self._token_a: 100})) == {self._token_a}

    def _try_penalties(self) -> bool:
        biased = {"logit_bias": {self._token_a: 100, self._token_b: 60}, "temperature": 0, "max_tokens": 48}
        penalties: tuple[Json, ...] = ({}, {"frequency_penalty": 2}, {"repetition_penalty": 100})
        return [self._token_b in self._tokens(**biased, **penalty) for penalty in penalties] == [False, True, True]

    def _try_stop_token_ids(self) -> bool:
        return self._tokens(logit_bias={self._token_a: 100}, stop_token_ids=[self._token_a]) == [self._token_a]

    def _try_min_tokens(self) -> bool:
        return len(self._tokens(logit_bias={self._token_a: 100}, stop_token_ids=[self._token_a], min_tokens=3)) == 4

    def _try_ignore_eos(self) -> bool:
        eos_bias = dict.fromkeys(self._end_tokens, 100)
        lengths = [len(self._tokens(logit_bias=eos_bias, ignore_eos=ignore)) for ignore in (False, True)]
        return lengths == [1 if eos_bias else 16, 16]

    def _try_prefix_cache(self) -> bool:
        prompt = secrets.token_hex(64)
        return self._cached_tokens(prompt) == 0 and any(self._cached_tokens(prompt) for _ in range(8))

    def _try_cache_salt(self) -> bool:
        prompt = secrets.token_hex(64)
        return not any(self._cached_tokens(prompt, cache_salt=secrets.token_hex(8)) for _ in range(8))

    def _try_grammar(self) -> bool:
        wanted = {"structured_outputs": {"choice": ["left", "right"]}, "ignore_eos": False}
        return self._choice(**wanted)["text"] in ("left", "right")

    def _try_stop(self) -> bool:
        choice = self._choice(logit_bias={self._token_a: 100}, stop="a")
        return (choice["text"].strip(), choice["finish_reason"]) == ("", "stop")

    def _try_echo(self) -> bool:
        return bool(self._choice(echo=True, logprobs=None)["text"].startswith(_PROMPT))

    def _try_choices(self) -> bool:
        return len({choice["text"] for choice in self._complete(n=3)["choices"]}) == 3

    def _try_prompt_lists(self) -> bool:
        return [choice["index"] for choice in self._complete(prompt=["a", "b"])["choices"]] == [0, 1]

    def _try_chat(self) -> bool:
        return bool(self._chat()["choices"][0]["message"]["role"] == "assistant")

    def _try_tool_choice(self) -> bool:
        named = {"type": "function", "function": {"name": "paint"}}
        reply = self._chat(tools=_TOOLS, tool_choice=named, max_tokens=200, enable_thinking=False)
        [call] = reply["choices"][0]["message"]["tool_calls"]
        return bool(json.loads(call["function"]["arguments"]) == {"colour": "red"})

    def _try_tools(self) -> bool:
        """Checks only that the tools reach the prompt, since a model need not choose to call one."""
        return bool(self._chat(tools=_TOOLS)["usage"]["prompt_tokens"] > self._chat()["usage"]["prompt_tokens"])

    def _try_reasoning(self) -> bool:
        """Checks only that no reasoning shows in the content, since a model need not reason."""
        message = self._chat(enable_thinking=True, max_tokens=16)["choices"][0]["message"]
        return not (message["content"] or "").lstrip().startswith("<think>")
