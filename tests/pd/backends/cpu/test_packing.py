"""Whatever happens to a checkpoint or to the cache directory, a node answers as the checkpoint says."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from pd.backends.cpu import packing
from pd.errors import StartupError
from tests.support.checkpoints import save_tiny_llama
from tests.support.engines import load_model, run, sequence
from tests.support.families import edit_config

MATRIX = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def model(tmp_path):
    return save_tiny_llama(tmp_path / "model", shard_size="1GB")


@pytest.fixture
def packs(cache):
    """Lists the files of packed weights that this test has made."""
    earlier = set(cache.glob("weights/*/*/*"))
    return lambda: sorted(path for path in set(cache.glob("weights/*/*/*")) - earlier if path.name != "lock")


def serve(model, **settings):
    parts = load_model(model, **settings)
    return SimpleNamespace(fingerprint=parts.fingerprint, reply=run(parts.engine, [sequence([1, 2, 3])]))


def rewrite_in_place(model, row=50):
    """Changes one row, and leaves the file its inode, its size and its modification time."""
    path = model / "model.safetensors"
    status = path.stat()
    numbers = load_file(path)[MATRIX][row].clone()
    content = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(content.index(numbers.view(torch.uint8).numpy().tobytes()))
        file.write((numbers + 1).view(torch.uint8).numpy().tobytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def fresh_copy(model):
    return shutil.copytree(model, model.with_name("copy"))


@pytest.mark.parametrize("row", [1, 50])
def test_a_checkpoint_rewritten_in_place_gives_its_own_answers_and_leaves_no_old_pack(model, packs, row):
    before = serve(model)
    sizes = [path.stat().st_size for path in packs() if path.suffix == ".bin"]
    rewrite_in_place(model, row)
    after = serve(model)
    assert after.reply != before.reply
    assert after.fingerprint != before.fingerprint
    assert [path.stat().st_size for path in packs() if path.suffix == ".bin"] == sizes
    assert after == serve(model) == serve(fresh_copy(model))


def test_a_checkpoint_written_again_with_the_same_numbers_is_not_packed_again(model, monkeypatch):
    before = serve(model)
    save_tiny_llama(model, shard_size="1GB")
    monkeypatch.setattr(packing, "pack", lambda *_: pytest.fail("it was packed again"))
    assert serve(model) == before


def test_a_change_to_the_size_of_fp8_blocks_is_packed_again(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors[MATRIX] = tensors[MATRIX].to(torch.float8_e4m3fn)
    tensors[f"{MATRIX}_scale_inv"] = torch.tensor([[1.0, 3.0]])
    save_file(tensors, model / "model.safetensors")

    def serve_with_blocks(model, width):
        edit_config(model, quantization_config={"quant_method": "fp8", "weight_block_size": [128, width]})
        return serve(model).reply

    assert serve_with_blocks(model, 128) != serve_with_blocks(model, 96) == serve_with_blocks(fresh_copy(model), 96)


def overwrite_a_part(path):
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(20_000))


def shift_an_offset(path):
    path.write_bytes(path.read_bytes().replace(b"[0, ", b"[64,").replace(b" 86016,", b" 86080,", 1))


@pytest.mark.parametrize(
    ("is_data", "damage"),
    [(True, overwrite_a_part), (True, lambda path: os.truncate(path, 100)), (False, shift_an_offset)],
    ids=["overwritten", "cut off", "index"],
)
def test_a_damaged_pack_is_made_again(model, packs, is_data, damage):
    before = serve(model)
    [path] = [path for path in packs() if (path.suffix == ".bin") == is_data]
    intact = path.read_bytes()
    damage(path)
    assert path.read_bytes() != intact
    assert serve(model) == before


def test_a_change_while_the_weights_are_packed_stops_the_start_and_is_not_kept(model, monkeypatch):
    original = (model / "model.safetensors").read_bytes()
    expected = serve(fresh_copy(model))

    def pack(weights, dtype, real=packing.pack):
        if weights.shape == (96, 176) and (model / "model.safetensors").read_bytes() == original:
            rewrite_in_place(model)
        return real(weights, dtype)

    with monkeypatch.context() as patch, pytest.raises(StartupError, match="changed while it was being loaded"):
        patch.setattr(packing, "pack", pack)
        serve(model)
    (model / "model.safetensors").write_bytes(original)
    assert serve(model) == expected


def test_a_draft_model_rewritten_in_place_is_packed_again(tiny, model, packs):
    def packed_draft():
        load_model(tiny, speculate="draft", draft_model=str(model))
        return [path.read_bytes() for path in packs() if path.suffix == ".bin"]

    before = packed_draft()
    rewrite_in_place(model)
    assert packed_draft() != before


def test_packs_without_checksums_are_deleted(model, cache):
    unchecked = cache / "weights" / "0123456789abcdef" / "fedcba9876543210"
    unchecked.mkdir(parents=True, exist_ok=True)
    (unchecked / "bfloat16-2.bin").touch()
    load_model(model)
    assert not unchecked.parent.exists()
