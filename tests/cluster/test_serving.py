"""A cluster as an operator sets it up, with a model that thinks and calls tools by a script."""

import json
import os
import shutil
import ssl
import subprocess
import urllib.request

import openai
import pytest
import trustme
from transformers import AutoTokenizer

from tests.support.processes import PD, error_line, fetch, node, router, serve, wait_until
from tests.support.traps import trap_environment

TEMPLATE = """{% if tools %}<tools>{{ tools | tojson }}</tools> Call with <tool_call>.{% endif %}{{ motto }}
{%- for message in messages %}<{{ message.role }}>
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}
{%- endfor %}<assistant>{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}"""

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
ORIGIN = "https://app.example"


class Site:
    def __init__(self, cluster, directory, tokenizer, authority):
        self.url = cluster.url
        self.tokenizer = tokenizer
        self.authority = authority
        self.tls = ssl.create_default_context(cafile=authority)
        self._directory = directory
        self.client = self.connect("second-key")

    def connect(self, key):
        http = openai.DefaultHttpxClient(verify=self.tls)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, http_client=http, max_retries=0)

    def prompt(self, **fields):
        tokens = self.client.post(f"{self.url}/tokenize", cast_to=object, body={"messages": HELLO} | fields)["tokens"]
        return self.tokenizer.decode(tokens), len(tokens)

    def script(self, text, **fields):
        """Makes the model begin its next reply with this text."""
        script = dict(enumerate(self.tokenizer.encode(text), self.prompt(**fields)[1]))
        (self._directory / "script").write_text(json.dumps(script))

    def chat(self, **fields):
        return self.client.chat.completions.create(model="alias", messages=HELLO, seed=1, extra_body=fields)

    def ask(self, path, method="GET", **headers):
        try:
            return urllib.request.urlopen(
                urllib.request.Request(self.url + path, None, headers, method=method), context=self.tls
            )
        except urllib.error.HTTPError as error:
            return error


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    model = shutil.copytree(tiny, directory / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    (directory / "template.jinja").write_text(TEMPLATE)

    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    (directory / "pd.toml").write_text(
        f'served_model_name = ["name", "alias"]\nforce_include_usage = true\nallowed_origins = "{ORIGIN}"\n'
    )

    settings = {"config": directory / "pd.toml", "api_key": "first-key,second-key", "max_model_len": 500, "prefill": 0}
    settings |= {"chat_template": directory / "template.jinja", "ssl_certfile": directory / "server.pem"}
    with serve(model, options={"env": trap_environment(directory)}, **settings) as cluster:
        yield Site(cluster, directory, tokenizer, str(directory / "ca.pem"))


def test_reasoning_content_and_parallel_calls_come_apart_streamed_or_not(site):
    calls = "".join(
        f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>' for city in "京🙂"
    )
    site.script(f"<think>\nRain?\n</think>\n\nI will look.\n{calls}<end>", tools=TOOLS)
    [whole] = site.chat(tools=TOOLS).choices
    with site.client.chat.completions.stream(model="name", messages=HELLO, tools=TOOLS) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()

    assert len(pieces) > 10
    assert streamed.usage.completion_tokens > 20
    for choice in (whole, streamed.choices[0]):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Rain?", "Rain?", "I will look.")
        assert [call.function.arguments for call in message.tool_calls] == ['{"city": "京"}', '{"city": "🙂"}']
        assert (len({call.id for call in message.tool_calls}), choice.finish_reason) == (2, "tool_calls")

    assert len(site.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert site.chat(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    replayed = site.prompt(messages=[*HELLO, whole.message.to_dict() | {"reasoning_content": None}])[0]
    assert "<think>Rain?</think>I will look.weather(京)weather(🙂)" in replayed


@pytest.mark.parametrize(("fields", "opening"), [({"enable_thinking": True}, ""), ({}, "<think>")])
def test_a_grammar_binds_only_after_the_reasoning(site, fields, opening):
    site.script(f"{opening}Not JSON.</think>", **fields)
    message = site.chat(guided_choice=["yes"], **fields).choices[0].message
    assert (message.reasoning, message.content) == ("Not JSON.", "yes")


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({"reasoning_effort": "high"}, "<think>"),
        ({"reasoning_effort": "none"}, "</think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "</think>"),
        ({"chat_template_kwargs": {"motto": "Hi"}}, "Hi<user>Hello<assistant>"),
    ],
)
def test_fields_reach_the_template(site, fields, end):
    assert site.prompt(**fields)[0].endswith(end)


def test_a_key_guards_every_route_but_health_and_live(site):
    paths = ["/health", "/live", "/v1/models", "/capabilities", "/pool_status", "/openapi.json", "/tokenize", "/other"]
    assert [site.ask(path).status for path in paths] == [200, 200, *[401] * 6]
    with pytest.raises(openai.AuthenticationError):
        site.connect("first-ke").models.list()
    assert [model.id for model in site.connect("first-key").models.list()] == ["name", "alias"]

    [decode] = json.load(site.ask("/pool_status", Authorization="Bearer first-key"))["nodes"]
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{decode['url']}/tenancies")

    trusting = os.environ | {"SSL_CERT_FILE": site.authority}
    assert "wants a key" in error_line("status", site.url, env=trusting)
    subprocess.run([PD, "status", site.url, "--api-key", "first-key"], env=trusting, check=True)


def test_only_the_allowed_origin_gets_cors_headers(site):
    preflight = site.ask(
        "/v1/completions", "OPTIONS", Origin=ORIGIN, **{"Access-Control-Request-Headers": "authorization"}
    )
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    allowed = [site.ask("/health", Origin=origin).headers["Access-Control-Allow-Origin"] for origin in (ORIGIN, "null")]
    assert allowed == [ORIGIN, None]


def test_names_limits_and_the_request_id(site):
    reply = site.chat(max_tokens=1)
    assert (reply.model, reply.id) == ("name", f"chatcmpl-{reply._request_id}")
    with pytest.raises(openai.NotFoundError, match=r"'name', .*'alias"):
        site.client.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 500 tokens") as caught:
        site.chat(max_tokens=500)
    assert (caught.value.code, len(caught.value.request_id)) == ("context_length_exceeded", 24)


def test_a_node_without_grammars_says_so_and_a_false_claim_is_found_out(tiny, tmp_path):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json"))
    (tmp_path / "ignore penalties").touch()
    strict = {"env": os.environ | {"PD_STRICT_FIELDS": "true"}}
    with router(tiny, strict) as cluster, node("decode", bare, cluster.control, trap_environment(tmp_path)):
        wait_until(cluster.nodes, 240)
        claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
        assert (claims["grammar"], claims["tool_choice"], claims["penalties"]) == (False, False, True)

        status, headers, reply = fetch(f"{cluster.url}/v1/completions", {"prompt": "a", "guided_regex": "a"})
        assert (status, headers["x-should-retry"], reply["error"]["param"]) == (501, "false", "guided_regex")
        assert error_line("probe", cluster.url).endswith("claims what it cannot do: penalties")

        status, _, reply = fetch(f"{cluster.url}/v1/completions", {"prompt": "a", "stream_options": {"flavour": 1}})
        assert (status, reply["error"]["param"]) == (400, "stream_options.flavour")
