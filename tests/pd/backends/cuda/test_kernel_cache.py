"""A damaged file among Triton's compiled kernels costs a rebuild."""

import shutil
from pathlib import Path

import pytest
import torch

from pd.runtime.gpus import GpuAssignment

pytestmark = pytest.mark.triton

triton = pytest.importorskip("triton")
tl = triton.language


def fill(target, value: tl.constexpr):
    tl.store(target, value)


@pytest.fixture
def compile_fill(tmp_path, monkeypatch):
    """Compiles through the cache that a node uses, and returns the kernel and whether it was found there."""
    from triton.backends.compiler import GPUTarget

    from pd.backends.cuda.gpu import open_gpu

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "unused"))
    open_gpu(GpuAssignment(0, 1), 1.0, torch.float32, tmp_path, vendor_matmul=False)
    hits = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **rest: hits.append(cache_hit))

    def compile_fill(value=1):
        signature = {"target": "*i32", "value": "constexpr"}
        source = triton.compiler.ASTSource(triton.JITFunction(fill), signature, {"value": value})
        return triton.compile(source, target=GPUTarget("cuda", 80, 32)), hits[-1]

    return compile_fill


def directory_of(kernel):
    return Path(kernel.metadata_group["fill.cubin"]).parent


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b""), Path.unlink])
def test_damage_to_any_file_costs_one_rebuild(compile_fill, damage):
    good, _ = compile_fill()
    for path in sorted(directory_of(good).iterdir()):
        damage(path)
        rebuilt, was_cached = compile_fill()
        assert (rebuilt.kernel, was_cached) == (good.kernel, False), path.name
        assert compile_fill()[1]


def test_kernels_are_kept_in_the_cache_directory(compile_fill, tmp_path):
    assert directory_of(compile_fill()[0]).parent == tmp_path / "triton"


def test_another_kernels_files_are_not_taken(compile_fill):
    (one, _), (two, _) = compile_fill(1), compile_fill(2)
    assert one.kernel != two.kernel
    shutil.copytree(directory_of(two), directory_of(one), dirs_exist_ok=True)
    assert compile_fill(1)[0].kernel == one.kernel


def test_a_damaged_launcher_is_not_found(compile_fill):
    """Triton keeps the shared libraries that launch its kernels as single files."""
    cache = triton.runtime.cache.get_cache_manager("ab" * 32)
    path = cache.put(b"machine code", "launcher.so")
    assert cache.get_file("launcher.so") == path
    flip_a_bit(Path(path))
    assert cache.get_file("launcher.so") is None
