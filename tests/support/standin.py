"""A stand-in for vLLM 0.32, which drives the real connector as vLLM does. transformers computes its KV.

It has vLLM's block pool, prefix cache and ranks in small, in one process. `install` makes it a package named vllm.
"""

import argparse
import asyncio
import enum
import importlib
import itertools
import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace as Fields

BLOCKS = 200

_MODULES = {
    "vllm/distributed/__init__.py": "get_tensor_model_parallel_rank",
    "vllm/distributed/kv_transfer/kv_connector/v1/base.py": "KVConnectorBase_V1, KVConnectorMetadata, KVConnectorRole",
    "vllm/entrypoints/cli/main.py": "main; main()",
}


def install(directory, version="0.32.0"):
    """Returns the environment in which this Python has it."""
    files = {name: f"from tests.support.standin import {names}" for name, names in _MODULES.items()}
    files[f"vllm-{version}.dist-info/METADATA"] = f"Name: vllm\nVersion: {version}\n"
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return os.environ | {"PYTHONPATH": f"{directory}:{Path(__file__).parents[2]}"}


def make_layer(order, blocks, heads, tokens, content, dtype):
    """Returns a cache tensor of [blocks, heads, tokens, content], with heads or tokens outermost in a block."""
    import torch

    if order == "tokens":
        return torch.full((blocks, tokens, heads, content), torch.nan, dtype=dtype).transpose(1, 2)
    return torch.full((blocks, heads, tokens, content), torch.nan, dtype=dtype)


def store(order, layer, slot, key, value):
    """Writes one token's key and value, each [heads, size], where vLLM's kernels put them."""
    tokens, size = layer.shape[2], key.shape[-1]
    block, offset = divmod(slot, tokens)
    if order != "columns":
        layer[block, :, offset, :size], layer[block, :, offset, size:] = key, value
        return
    flat = layer[block].view(len(key), -1)
    flat[:, offset : size * tokens : tokens] = key
    flat[:, (tokens + offset) * size : (tokens + offset + 1) * size] = value


KVConnectorRole = enum.Enum("KVConnectorRole", ["SCHEDULER", "WORKER"])


class KVConnectorMetadata:
    pass


class KVConnectorBase_V1:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._vllm_config = vllm_config

    def bind_connector_metadata(self, connector_metadata):
        pass


_ranks = itertools.count()


def get_tensor_model_parallel_rank():
    return next(_ranks)


class Blocks:
    """vLLM's block pool and prefix cache. The block that has been free the longest is reused first."""

    def __init__(self, tokens):
        self.tokens = tokens
        self.free = list(range(1, BLOCKS))
        self.ref_counts = Counter()
        self.cached = {}

    def get_num_free_blocks(self):
        return len(self.free)

    def keys(self, request, length):
        return [(request.salt, *request.prompt[:end]) for end in range(self.tokens, length + 1, self.tokens)]

    def take(self, request):
        keys = itertools.takewhile(self.cached.__contains__, self.keys(request, len(request.prompt) - 1))
        hits = [self.cached[key] for key in keys]
        self.free = [block for block in self.free if block not in hits]
        new = [self.free.pop(0) for _ in range(-(-len(request.prompt) // self.tokens) - len(hits))]
        self.cached = {key: block for key, block in self.cached.items() if block not in new}
        request.blocks = hits + new
        self.ref_counts.update(request.blocks)
        return len(hits) * self.tokens

    def release(self, request):
        self.ref_counts.subtract(request.blocks)
        self.free += [block for block in reversed(request.blocks) if not self.ref_counts[block]]


class Engine:
    def __init__(self, flags):
        transfer = json.loads(flags.kv_transfer_config)
        kind = getattr(importlib.import_module(transfer["kv_connector_module_path"]), transfer["kv_connector"])
        self.flags, self.blocks = flags, Blocks(flags.block_size)
        self.waiting, self.held = [], {}
        self.has_work = asyncio.Event()

        shape = json.loads(Path(flags.model, "config.json").read_text())
        names = [f"model.layers.{index}.self_attn.attn" for index in range(shape["num_hidden_layers"])]
        config = self._config(transfer, names)
        cache_config = Fields(kv_cache_groups=[Fields(kv_cache_spec=Fields(block_size=flags.block_size))])

        import torch

        self.heads, dtype = shape["num_key_value_heads"] // flags.tensor_parallel_size, getattr(torch, flags.dtype)
        sizes = BLOCKS, self.heads, flags.block_size, 2 * shape["head_dim"]
        self.ranks = [kind(config, KVConnectorRole.WORKER, cache_config) for _ in range(flags.tensor_parallel_size)]
        self.caches = [{name: make_layer(flags.order, *sizes, dtype) for name in names} for _ in self.ranks]
        for rank, cache in zip(self.ranks, self.caches, strict=True):
            rank.register_kv_caches(dict(reversed(cache.items())))
        self.scheduler = kind(config, KVConnectorRole.SCHEDULER, cache_config)
        self.scheduler.bind_gpu_block_pool(self.blocks)

        from transformers import AutoModel

        torch.set_num_threads(1)
        self.model = AutoModel.from_pretrained(flags.model, dtype=dtype).requires_grad_(False)

    def _config(self, transfer, names):
        flags = self.flags
        layer = Fields(get_attn_backend=lambda: Fields(get_name=lambda: flags.attention_backend), isa="vec")
        return vllm_config(
            flags.model,
            kv_transfer_config=Fields(**transfer),
            compilation_config=Fields(static_forward_context=dict.fromkeys(names, layer)),
            tensor_parallel_size=flags.tensor_parallel_size,
            max_model_len=flags.max_model_len,
        )

    async def run(self):
        while True:
            if not self.waiting and not self.held:
                self.has_work.clear()
                await self.has_work.wait()
            request = self.waiting.pop(0) if self.waiting else None
            if request:
                cached = self.blocks.take(request)
                self.scheduler.get_num_new_matched_tokens(request, cached)
                self.scheduler.update_state_after_alloc(request, None, 0)
            metadata = self.scheduler.build_connector_meta(Fields(total_num_scheduled_tokens=int(bool(request))))
            for rank in self.ranks:
                rank.bind_connector_metadata(metadata)
            await (asyncio.to_thread(self._compute, request, cached) if request else asyncio.sleep(0.001))

            for name in set.intersection(*(rank.get_finished(set())[0] for rank in self.ranks)):
                self.blocks.release(self.held.pop(name))
            if request:
                self.blocks.cached |= zip(self.blocks.keys(request, len(request.prompt)), request.blocks, strict=False)
                request.num_output_tokens = int(not request.is_aborted)
                self.finish(request)

    def finish(self, request):
        if self.scheduler.request_finished(request, request.blocks)[0]:
            self.held[request.request_id] = request
        else:
            self.blocks.release(request)
        request.ended.set()

    def _compute(self, request, cached):
        import torch

        computed, size = self.model(torch.tensor([request.prompt])).past_key_values.layers, self.flags.block_size
        for rank, cache in enumerate(self.caches):
            heads = slice(rank * self.heads, (rank + 1) * self.heads)
            for layer, each in zip(cache.values(), computed, strict=True):
                for at in range(cached, len(request.prompt)):
                    slot = request.blocks[at // size] * size + at % size
                    store(self.flags.order, layer, slot, each.keys[0, heads, at], each.values[0, heads, at])


def vllm_config(model, tensor_parallel_size=1, max_model_len=512, **more):
    ones = ("pipeline_parallel", "data_parallel", "prefill_context_parallel", "decode_context_parallel")
    sizes = {f"{name}_size": 1 for name in ones} | {"tensor_parallel_size": tensor_parallel_size}
    unchanged = {"hf_overrides": {}, "hf_config_path": None, "quantization": None}
    return Fields(
        model_config=Fields(model=model, max_model_len=max_model_len, hf_config=Fields(), **unchanged),
        parallel_config=Fields(nnodes=1, distributed_executor_backend="mp", **sizes),
        cache_config=Fields(cache_dtype="auto", enable_prefix_caching=True),
        load_config=Fields(load_format="auto"),
        lora_config=None,
        speculative_config=None,
        **more,
    )


async def serve(flags):
    from aiohttp import web

    engine, numbers = Engine(flags), itertools.count()

    async def models(http):
        if http.headers["Authorization"] != f"Bearer {flags.api_key}":
            raise web.HTTPUnauthorized
        return web.json_response({})

    async def complete(http):
        await models(http)
        body = await http.json()
        if len(body["prompt"]) + body["max_tokens"] > flags.max_model_len:
            error = {"message": f"This model's maximum context length is {flags.max_model_len} tokens."}
            return web.json_response({"error": error}, status=400)

        request = Fields(request_id=str(next(numbers)), salt=body.get("cache_salt"), ended=asyncio.Event(), **body)
        request.blocks, request.num_output_tokens, request.is_aborted = [], 0, False
        engine.waiting.append(request)
        engine.has_work.set()
        try:
            await request.ended.wait()
        finally:
            request.is_aborted = True
            if request in engine.waiting:
                engine.waiting.remove(request)
                engine.finish(request)
        return web.json_response({})

    async def metrics(http):
        return web.Response(text=f"vllm:kv_cache_usage_perc {1 - len(engine.blocks.free) / (BLOCKS - 1)}\n")

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/v1/models", models), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.UnixSite(runner, flags.uds).start()
    await engine.run()


def main():
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--dtype", "--uds", "--kv-transfer-config"):
        parser.add_argument(name)
    for name, default in {"block-size": 32, "max-model-len": 512, "tensor-parallel-size": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--disable-uvicorn-access-log", action="store_true")
    parser.add_argument("--attention-backend", default="CPU_ATTN")
    parser.add_argument("--api-key", default=os.environ["VLLM_API_KEY"])
    parser.add_argument("--order", default="columns", help="how it really lays a block out")
    asyncio.run(serve(parser.parse_args()))
