"""Checkpoints to serve, and transformers as the oracle for them."""

import functools
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = Path(__file__).with_name("story.txt").read_text()
TINY_VOCABULARY = 389  # not a whole number of tiles
TINY_CONTEXT = 4096

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def save_tiny_llama(directory, seed=0, shard_size="300KB", **changes):
    """Saves a tiny model of Llama 3's shape. Its weights are large enough for a wrong mask or rotation to show."""
    fields = {
        "vocab_size": TINY_VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 176,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": TINY_CONTEXT,
        "initializer_range": 0.15,
        "rope_parameters": dict(LLAMA3_ROPE),
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**fields | changes))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.to(torch.bfloat16).save_pretrained(directory, max_shard_size=shard_size)
    return save_tokenizer(directory)


def save_tokenizer(directory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, special_tokens=["<end>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([STORY], trainer)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)
    wrapped.save_pretrained(directory)
    return directory


@functools.cache
def _oracle(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def oracle_logprobs(model, prompt, generated):
    """Returns transformers' logprobs in float32, shaped [generated tokens, vocabulary]."""
    torch.set_num_threads(2)
    with torch.no_grad():
        output = _oracle(str(model))(
            torch.tensor([[*prompt, *generated[:-1]]]), logits_to_keep=len(generated), use_cache=False
        )
    return output.logits[0].log_softmax(-1)


def logprob_errors(model, prompt, tokens):
    """Returns how far the logprob of each token, and of each of its alternatives, is from the oracle's."""
    expected = oracle_logprobs(model, prompt, [token.id for token in tokens])
    return [
        abs(float(row[other]) - logprob)
        for row, token in zip(expected, tokens, strict=True)
        for other, logprob in dict([(token.id, token.logprob), *token.top]).items()
    ]


def random_prompt(length, seed=0):
    """Returns a prompt for the tiny model. No two prompts share a page."""
    return random.Random(f"{length} {seed}").choices(range(TINY_VOCABULARY), k=length)
