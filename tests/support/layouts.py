"""Tokenizer files in the layouts that checkpoints are published in. No weights are written."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.checkpoints import STORY

VOCAB_SIZE = 1024
FIRST_FREE_ID = 600
SPECIAL = ["<unk>", "<s>", "</s>"]

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{{ unk_token }}{{ pad_token }}{{ image_token }}{{ tools | tojson if tools }}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_CORPUS = [STORY, *["in 2024 a cafe\u0301 sold 2024 caf\u00e9s  x\u0331x\u0331"] * 50]


@functools.cache
def byte_level():
    """The text of a tokenizer.json whose splitting is that of no tokenizer class."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=FIRST_FREE_ID, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer.to_str()


@functools.cache
def sentencepiece():
    """The text of a tokenizer.json like Llama 2's, whose normalizer puts a space before each run of text."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=FIRST_FREE_ID, special_tokens=pieces))
    model = json.loads(trained.to_str())["model"]

    merges = list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.to_str()


def write_layout(directory, base=byte_level, options=None, files=None, config=None, tokenizer=None):
    """`options`, `config` and `tokenizer` change the three JSON files. `files` maps other names to text or to JSON."""
    contents = {
        "config.json": CONFIG | (config or {}),
        "tokenizer.json": json.loads(base()) | (tokenizer or {}),
        "tokenizer_config.json": {"chat_template": TEMPLATE} | (options or {}),
    }
    for name, content in (contents | (files or {})).items():
        if content is not None:
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return directory
