"""The tokenizer that is written out for llguidance has the tokens of every file."""

from llguidance import LLTokenizer
from transformers import AutoTokenizer

from pd.checkpoint.files import ModelFiles
from pd.checkpoint.tokenizer import export_tokenizer
from tests.support.layouts import VOCAB_SIZE, sentencepiece, write_layout


def test_llguidance_reads_the_tokens_that_transformers_has(tmp_path):
    options = {"tokenizer_class": "LlamaTokenizer"}
    folder = write_layout(tmp_path / "model", sentencepiece, options, {"added_tokens.json": {"[call]": 600}})
    files = ModelFiles(str(folder), tmp_path)
    export_tokenizer(files, tmp_path).write_text("damaged")

    exported = LLTokenizer(export_tokenizer(files, tmp_path).read_text(encoding="utf-8"), n_vocab=VOCAB_SIZE)
    token = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("[call]")
    assert exported.decode_bytes([token]) == b"[call]"


def test_a_model_without_a_tokenizer_has_none_to_export(tmp_path):
    write_layout(tmp_path, files={"tokenizer.json": None})
    assert export_tokenizer(ModelFiles(str(tmp_path), tmp_path), tmp_path) is None
