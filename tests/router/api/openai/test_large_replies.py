"""Assembling a large reply must let other threads run."""

import asyncio
import json.encoder

from tests.support.api import api, until


async def test_a_whole_reply_is_not_encoded_in_one_call_that_holds_the_gil(tiny, cache, monkeypatch):
    make_encoder, encoded_in_c = json.encoder.c_make_encoder, []

    def make_watched_encoder(*options):
        encode = make_encoder(*options)
        return lambda value, level: encoded_in_c.append(value) or encode(value, level)

    monkeypatch.setattr(json.encoder, "c_make_encoder", make_watched_encoder)
    async with api(tiny, cache) as rig:
        body = {"prompt": list(range(300)), "max_tokens": 1}
        response = asyncio.ensure_future(rig.client.post("/v1/completions", json=body))
        [reserve] = await until(rig.story.reserves)
        rig.story.grant("decode", reserve)
        rig.story.generate("decode", reserve.attempt, 0, 50, "length")
        reply = await (await response).json()

    assert reply["usage"]["total_tokens"] == 301
    assert body in encoded_in_c  # The client's own call shows that the watch works.
    assert reply not in encoded_in_c
