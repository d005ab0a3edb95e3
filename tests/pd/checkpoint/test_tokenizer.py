"""The tokenizer that is written out for llguidance has the tokens of every file."""

import shutil

from llguidance import LLTokenizer
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from pd.checkpoint.files import ModelFiles
from pd.checkpoint.tokenizer import export_tokenizer
from tests.support.engines import load_model
from tests.support.layouts import VOCAB_SIZE, sentencepiece, write_layout


def test_llguidance_reads_the_tokens_that_transformers_has(tmp_path):
    options = {"tokenizer_class": "LlamaTokenizer"}
    directory = write_layout(tmp_path / "model", sentencepiece, options, {"added_tokens.json": {"[call]": 600}})
    files = ModelFiles(str(directory), tmp_path)
    export_tokenizer(files, tmp_path).write_text("damaged")

    exported = LLTokenizer(export_tokenizer(files, tmp_path).read_text(encoding="utf-8"), n_vocab=VOCAB_SIZE)
    token = AutoTokenizer.from_pretrained(directory).convert_tokens_to_ids("[call]")
    assert exported.decode_bytes([token]) == b"[call]"


def test_a_model_without_a_tokenizer_has_none_to_export(tmp_path):
    write_layout(tmp_path, files={"tokenizer.json": None})
    assert export_tokenizer(ModelFiles(str(tmp_path), tmp_path), tmp_path) is None


def test_a_decode_node_has_the_tokens_of_every_file(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "added_tokens.json").write_text('{"[call]": 380}')
    exported = Tokenizer.from_file(str(load_model(model).tokenizer))
    assert exported.get_vocab() == AutoTokenizer.from_pretrained(model).get_vocab()
