import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from benchmarks.checkpoints import save_random, save_tokenizer

FIELDS = {
    "model_type": "llama",
    "vocab_size": 70_000,  # The embedding is larger than the pool of random numbers.
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_a_random_checkpoint_has_distinct_rows_that_are_scaled_by_their_length(tmp_path):
    tensors = load_file(save_random(FIELDS, tmp_path) / "model.safetensors")
    assert len(tensors["model.embed_tokens.weight"].view(torch.int64).unique(dim=0)) == 70_000
    assert tensors["model.norm.weight"].tolist() == 64 * [1]
    assert tensors["model.layers.0.mlp.up_proj.weight"].abs().max() == 1 / 8
    assert tensors["model.layers.0.mlp.down_proj.weight"].abs().max() == 1 / 16
    assert not tensors["model.layers.0.mlp.up_proj.weight"].equal(tensors["model.layers.0.mlp.gate_proj.weight"])


def test_the_made_up_tokenizer_encodes_any_text_and_decodes_every_id(tmp_path):
    save_tokenizer(1000, tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert tokenizer.get_vocab_size() == 1000
    assert tokenizer.decode(tokenizer.encode("Grüße, world").ids) == "Grüße, world"
    assert all(tokenizer.decode([token]) for token in range(1, 1000))
