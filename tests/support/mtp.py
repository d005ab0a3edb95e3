"""Tiny checkpoints with a multi-token-prediction (MTP) layer, and transformers' layers as the oracle for its drafts."""

import functools
import json
import math

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from tests.support.families import edit_config, read_tensors, save_family, write_tensors

DONORS = {"deepseek_v3": 1, "deepseek_v32": 1, "glm_moe_dsa": 2, "qwen3_5": 1, "qwen3_5_moe_text": 1}
"""For each family, the index of a decoder layer of the right kind, whose weights the MTP layer copies."""


def _names(family, layers):
    """Returns where the family's maker stores the MTP layer's decoder layer, and each of its other modules."""
    if family.startswith("qwen"):
        parts = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
        return "mtp.layers.0", {part: f"mtp.{name}.weight" for part, name in parts.items()}
    parts = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
    return f"model.layers.{layers}", {part: f"model.layers.{layers}.{name}.weight" for part, name in parts.items()}


def save_with_mtp(family, directory):
    """Saves a checkpoint with an MTP layer.

    Four tokens stand out in the LM head, so that a first or a second draft token is often right by chance.
    """
    fields = json.loads((save_family(family, directory) / "config.json").read_text())
    tensors = read_tensors(directory)
    decoder_layer, names = _names(family, fields.get("num_hidden_layers"))
    for name in list(tensors):
        root, _, rest = name.partition(f".layers.{DONORS[family]}.")
        if rest and "visual" not in root:
            tensors[f"{decoder_layer}.{rest}"] = tensors[name].clone()

    head = tensors["lm_head.weight"]
    hidden = head.shape[1]
    for part, name in names.items():
        tensors[name] = (
            torch.randn(hidden, 2 * hidden) / 8 if part == "eh_proj" else torch.rand(hidden) + 0.5
        ).bfloat16()
    tensors["lm_head.weight"] = torch.cat([head[:1] / 16, head[1:3], -head[1:3], head[5:] / 16])
    write_tensors(directory, tensors)
    edit_config(directory, **{"mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers": 1})
    return directory


class MTPOracle:
    """Computes what an MTP layer should draft, with transformers' own modules."""

    def __init__(self, family, directory):
        whole = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager").eval()
        self._model = whole.model
        self._head = whole.lm_head
        config = self._model.config
        decoder_layer = self._model.layers[DONORS[family]]
        self._layer = MtpLayer(config, lambda *_: decoder_layer, type(self._model.norm), 0)
        if family == "glm_moe_dsa":  # Its decoder layer also returns the indexer's selection.
            self._layer.post_norm.register_forward_pre_hook(lambda _, arguments: arguments[0][0])
        tensors = read_tensors(directory)
        for part, name in _names(family, config.num_hidden_layers)[1].items():
            getattr(self._layer, part).weight.data = tensors[name].float()
        self._positions = (3, 1, -1) if family.startswith("qwen") else (1, -1)  # Qwen3.5 has three axes, for images.
        self._states = functools.cache(self._compute_states)

    def check(self, tokens, path, drafts):
        """Checks `drafts`, the (token, probability) pairs that were proposed after these tokens and then this path."""
        with torch.no_grad():
            expected = self._head(self._states(tuple(tokens), tuple(path))[0, -1]).log_softmax(-1)
        assert int(expected.argmax()) in dict(drafts)
        assert max(abs(math.log(prob) - float(expected[token])) for token, prob in drafts) < 1e-3

    def _compute_states(self, tokens, path):
        """Returns the model's hidden states for all tokens but the last, then the MTP layer's for it and the path."""
        if path:
            hidden_states = self._states(tokens, path[:-1])
        else:
            hidden_states = self._model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state

        embedded = self._model.embed_tokens(torch.tensor([tokens[1:] + path]))
        length = hidden_states.shape[1]
        positions = torch.arange(length)
        mask = torch.full((1, 1, length, length), -math.inf).triu(1)
        if hasattr(self._model.config, "index_topk"):  # Such layers take a running count of tokens as their mask.
            mask = torch.arange(length + 1)[None]
        rotation = self._model.rotary_emb(embedded, positions.expand(self._positions))
        results = self._layer(embedded, hidden_states, rotation, mask, positions[None], None)
        return torch.cat([hidden_states, results[:, -1:]], dim=1)
