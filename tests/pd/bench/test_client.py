import pytest
from aiohttp import web

from pd.bench.client import PromptMessage, ServerProfile, TimedChunk, TimedReply, connect, send
from pd.bench.options import parse_address
from pd.bench.servers import probe_server
from pd.errors import StartupError
from tests.pd.bench.scripted import DONE, Scripted, delta, event, forever, obey, saying, token, usage, whole


async def ask(script, prompt="hello", **settings):
    with Scripted(script) as server:
        async with connect() as http:
            return await send(http, ServerProfile(f"{server.url}/v1", "scripted", **settings), prompt, 3)


async def test_events_are_read_across_comments_line_ends_and_split_writes():
    first = token("é").replace("\n", "\r\n")
    reply = await ask(saying(": wait\n\n", first[:9], first[9:], token("b") + token("c", "length"), usage(3, 7), DONE))
    assert (reply.error, reply.text, reply.prompt_tokens, reply.output_tokens) == (None, "ébc", 7, 3)
    assert len(reply.token_times_s) == 3


async def test_a_chats_opening_is_no_token_and_reasoning_is_one():
    chunks = delta(role="assistant", content=""), delta(reasoning_content="hm"), delta(content="hi"), delta("length")
    reply = await ask(saying(*chunks, DONE), (PromptMessage("user", "hello"),))
    assert (reply.error, reply.text, len(reply.token_times_s)) == (None, "hmhi", 2)


@pytest.mark.parametrize(
    ("texts", "tokens", "expected"),
    [
        (["a", "", "b"], 3, [0, 1, 2]),  # a special token
        (["", "a", "b"], 3, [0, 1, 2]),
        (["a", "", "b", ""], 3, [0, 1, 2]),  # and a closing chunk
        (["", "a", "b", ""], 2, [1, 2]),  # padding at both ends
        (["", "abc", "def"], 6, [1, 2]),  # padding, and several tokens in a chunk
        (["a", "", "b"], None, [0, 2]),
        ([""], 4, [0]),
    ],
)
def test_a_chunk_without_text_is_a_token_only_if_the_usage_says_so(texts, tokens, expected):
    chunks = [TimedChunk(100 + index, text) for index, text in enumerate(texts)]
    assert TimedReply(due_at=100, chunks=chunks, output_tokens=tokens).token_times_s == expected


@pytest.mark.parametrize(
    ("chunks", "error"),
    [
        ([token()], "the stream was cut short"),
        ([token(), DONE], "the stream was cut short"),
        ([token(), None], "the stream was cut short"),
        ([token(), event(error={"message": "node\nlost"}), DONE], "error in the stream: node lost"),
        ([token(), 'error: {"message": "full"}\n\n'], "error in the stream: full"),
        ([token("a", "abort"), DONE], "the server ended the reply with abort"),
        (["data: <html>\n\n"], "the stream has an event that is not OpenAI's"),
        (["data: [1]\n\n"], "the stream has an event that is not OpenAI's"),
        ([token() * 11_000], "the stream is far longer than was asked for"),
        (["x" * 2**21], "the stream is far longer than was asked for"),
        ([web.json_response({"error": {"message": "bad key sesame"}}, status=429)], "HTTP 429: bad key ***"),
        ([web.Response(status=307, headers={"Location": "/version"})], "HTTP 307: Temporary Redirect"),
        ([web.json_response({"choices": []})], "the reply was not streamed"),
    ],
)
async def test_a_failure_is_noted_with_its_cause(chunks, error):
    assert (await ask(saying(*chunks), authorization="Bearer sesame")).error == error


async def test_a_silent_server_times_out():
    async def script(_):
        yield ": still here\n\n"
        await forever()

    assert (await ask(script, timeout_s=0.05)).error == "no token for 0.05 s"


@pytest.mark.parametrize(
    ("refuses", "expected"),
    [
        (lambda body: False, ("token ids", True, True)),
        (lambda body: max(body["prompt"]) >= 4999, ("low token ids", True, True)),
        (lambda body: isinstance(body["prompt"], list), ("text", True, True)),
        (lambda body: "prompt" in body or "ignore_eos" in body, ("chat", False, True)),
        (lambda body: "stream_options" in body, ("token ids", False, False)),
    ],
)
async def test_a_server_gets_the_most_exact_request_that_it_takes(refuses, expected):
    def probes(body):
        return saying(web.Response(status=400))(body) if refuses(body) else obey(body)

    with Scripted(probes=probes) as server:
        async with connect() as http:
            probed = await probe_server(http, parse_address(server.url))
    assert (probed.prompt_format, probed.server.takes_ignore_eos, probed.server.takes_stream_options) == expected
    assert (probed.server.model, probed.software, probed.context_tokens) == ("scripted", "tests 1.2", 1000)


async def test_a_server_that_reads_token_ids_as_digits_gets_text():
    def probes(body):
        return saying(*whole(body)[:-2], usage(8, len(str(body["prompt"]))), DONE)(body)

    with Scripted(probes=probes) as server:
        async with connect() as http:
            assert (await probe_server(http, parse_address(server.url))).prompt_format == "text"


@pytest.mark.parametrize(
    ("text", "label", "url"),
    [
        ("localhost:8000", "localhost:8000", "http://localhost:8000/v1"),
        ("new one=https://host/v1/", "new one", "https://host/v1"),
        ("http://me:a=b/c@[::1]:80/v1/chat/completions", "[::1]:80", "http://[::1]:80/v1"),
        ("https://host/v1beta/openai", "host/v1beta/openai", "https://host/v1beta/openai"),
    ],
)
def test_a_url_may_be_spelled_in_several_ways(text, label, url):
    address = parse_address(text)
    assert (address.label, address.url) == (label, url)


@pytest.mark.parametrize("text", ["ftp://me:sesame@host", "host:port", "a=", "http://host/v1?key=sesame", "http://["])
def test_a_bad_url_is_refused_without_its_secret(text):
    with pytest.raises(StartupError, match="is not an HTTP URL") as refusal:
        parse_address(text)
    assert "sesame" not in str(refusal.value)
