"""What keeps web pages away from the API, and one key's client away from another's cache."""

import asyncio

import pytest

from tests.support.api import api, until

KEYED = {"api_key": "key"}
PROXIED = {"allowed_hosts": "LLM.example"}


@pytest.mark.parametrize(
    ("settings", "headers", "advice"),
    [
        ({}, {}, None),
        ({}, {"Host": "localhost:9"}, None),
        ({}, {"Host": "[::1]:9"}, None),
        ({}, {"Host": "localhost:9", "Origin": "http://localhost:9"}, None),
        ({}, {"Host": "localhost:9", "Origin": "http://localhost:10"}, "--allowed-origins"),
        ({}, {"Origin": "https://other.example"}, "--allowed-origins"),
        ({}, {"Origin": "null", "Sec-Fetch-Site": "same-origin"}, "--allowed-origins"),
        ({}, {"Origin": "https://other.example", "Sec-Fetch-Site": "same-site"}, "--allowed-origins"),
        ({}, {"Host": "other.example"}, "--allowed-hosts"),
        ({}, {"Host": "localhost.other.example"}, "--allowed-hosts"),
        ({}, {"Host": "other.example", "Origin": "http://other.example"}, "--allowed-hosts"),
        ({"host": "localhost"}, {"Host": "other.example"}, "--allowed-hosts"),
        ({"allowed_origins": "https://app.example"}, {"Origin": "https://app.example"}, None),
        ({"allowed_origins": "*"}, {"Origin": "https://other.example"}, None),
        ({"allowed_origins": "*"}, {"Host": "other.example"}, "--allowed-hosts"),
        ({"allowed_hosts": "*"}, {"Host": "other.example"}, None),
        ({"allowed_hosts": "*"}, {"Origin": "https://other.example"}, "--allowed-origins"),
        (KEYED, {"Host": "llm.example", "Origin": "https://llm.example"}, None),
        (KEYED, {"Origin": "https://other.example"}, "--allowed-origins"),
        (KEYED | PROXIED, {"Host": "other.example"}, "--allowed-hosts"),
        (PROXIED, {"Host": "llm.example:8443", "Origin": "https://llm.example:8443"}, None),
        (PROXIED, {"Origin": "https://llm.example"}, None),  # The proxy has replaced Host.
        (PROXIED, {"Origin": "https://llm.example:3000"}, "--allowed-origins"),
        ({}, {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}, None),
    ],
    ids=str,
)
async def test_a_cross_site_origin_or_host_is_refused_with_the_setting_that_allows_it(
    tiny, cache, settings, headers, advice
):
    async with api(tiny, cache, **settings) as rig:
        headers = headers | {"Content-Type": "text/plain", "Authorization": "Bearer key"}
        response = await rig.client.post("/tokenize", data='{"prompt": "a"}', headers=headers)
        assert response.status == (403 if advice else 200)
        assert not advice or advice in (await response.json())["error"]["message"]


async def salt_of(rig, key, **fields):
    body, headers = {"prompt": [1, 2], "max_tokens": 1} | fields, {"Authorization": f"Bearer {key}"}
    response = asyncio.ensure_future(rig.client.post("/v1/completions", json=body, headers=headers))
    [reserve] = await until(rig.story.reserves)
    rig.story.grant("decode", reserve)
    rig.story.generate("decode", reserve.attempt, 0, 50, "length")
    assert (await response).status == 200
    return reserve.salt


async def test_each_pair_of_key_and_cache_salt_has_one_namespace_on_every_router(tiny, cache):
    pairs = [("secret", None), ("secret-b", None), ("secret", "-b"), ("secret", "-bc"), ("secret-b", "c")]
    async with api(tiny, cache, api_key="secret,secret-b") as one, api(tiny, cache, api_key="secret-b,secret") as other:
        salts = [await salt_of(one, key, cache_salt=salt) for key, salt in pairs]
        assert [await salt_of(other, key, cache_salt=salt) for key, salt in pairs] == salts
    async with api(tiny, cache) as keyless:
        assert await salt_of(keyless, "secret") == b""
        salts.append(await salt_of(keyless, "secret", cache_salt="secret"))

    assert len(set(salts)) == len(salts)
    assert all(len(salt) == 32 and b"secret" not in salt for salt in salts)
