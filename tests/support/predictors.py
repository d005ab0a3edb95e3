"""Tiny checkpoints with a multi-token-prediction layer, and transformers' layers as the oracle for its guesses."""

import functools
import json
import math

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from tests.support.families import edit_config, read_tensors, save_family, write_tensors

DONORS = {"deepseek_v3": 1, "deepseek_v32": 1, "glm_moe_dsa": 2, "qwen3_5": 1, "qwen3_5_moe_text": 1}
"""For each family, a layer of the right kind, whose weights the new one's block takes."""


def _names(family, layers):
    """Where its maker stores the block, and each of MtpLayer's other modules."""
    if family.startswith("qwen"):
        parts = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
        return "mtp.layers.0", {part: f"mtp.{name}.weight" for part, name in parts.items()}
    parts = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
    return f"model.layers.{layers}", {part: f"model.layers.{layers}.{name}.weight" for part, name in parts.items()}


def save_with_mtp(family, folder):
    """Four tokens stand out in the output layer, so that a first or a second guess is often right by chance."""
    fields = json.loads((save_family(family, folder) / "config.json").read_text())
    tensors, (block, names) = read_tensors(folder), _names(family, fields.get("num_hidden_layers"))
    for name in list(tensors):
        root, _, rest = name.partition(f".layers.{DONORS[family]}.")
        if rest and "visual" not in root:
            tensors[f"{block}.{rest}"] = tensors[name].clone()

    head = tensors["lm_head.weight"]
    hidden = head.shape[1]
    for part, name in names.items():
        tensors[name] = (
            torch.randn(hidden, 2 * hidden) / 8 if part == "eh_proj" else torch.rand(hidden) + 0.5
        ).bfloat16()
    tensors["lm_head.weight"] = torch.cat([head[:1] / 16, head[1:3], -head[1:3], head[5:] / 16])
    write_tensors(folder, tensors)
    edit_config(folder, **{"mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers": 1})
    return folder


class MTPOracle:
    def __init__(self, family, folder):
        whole = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
        self._model, self._head = whole.model, whole.lm_head
        config, block = self._model.config, self._model.layers[DONORS[family]]
        self._layer = MtpLayer(config, lambda *_: block, type(self._model.norm), 0)
        if family == "glm_moe_dsa":  # Its block also returns the indexer's choice.
            self._layer.post_norm.register_forward_pre_hook(lambda _, arguments: arguments[0][0])
        tensors = read_tensors(folder)
        for part, name in _names(family, config.num_hidden_layers)[1].items():
            getattr(self._layer, part).weight.data = tensors[name].float()
        self._positions = (3, 1, -1) if family.startswith("qwen") else (1, -1)  # Qwen3.5 has three axes, for images.
        self._states = functools.cache(self._compute_states)

    def check(self, tokens, path, guesses):
        """`guesses` has tokens that may follow these tokens and then this path, each with its chance."""
        with torch.no_grad():
            expected = self._head(self._states(tuple(tokens), tuple(path))[0, -1]).log_softmax(-1)
        assert int(expected.argmax()) in dict(guesses)
        assert max(abs(math.log(chance) - float(expected[token])) for token, chance in guesses) < 1e-3

    def _compute_states(self, tokens, path):
        """The model's hidden state for each token but the last, and then the layer's own for that one and the path."""
        if path:
            fed = self._states(tokens, path[:-1])
        else:
            fed = self._model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state

        embedded, length = self._model.embed_tokens(torch.tensor([tokens[1:] + path])), fed.shape[1]
        positions, mask = torch.arange(length), torch.full((1, 1, length, length), -math.inf).triu(1)
        if hasattr(self._model.config, "index_topk"):  # Such layers take a running count of tokens as their mask.
            mask = torch.arange(length + 1)[None]
        rotation = self._model.rotary_emb(embedded, positions.expand(self._positions))
        results = self._layer(embedded, fed, rotation, mask, positions[None], None)
        return torch.cat([fed, results[:, -1:]], dim=1)
