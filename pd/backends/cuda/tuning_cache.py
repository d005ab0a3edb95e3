"""Keeps the tuner's results on disk, in one checksummed file for each shape of matmul."""

import contextlib
import json
from pathlib import Path

import torch
import triton
import xxhash

from pd.backends.cuda.choices import MatmulShape
from pd.files import read_checked, write_checked

Winners = dict[int, list[str]]
"""For each token count that was tuned, the `repr` of each candidate that was chosen."""


class TuningCache:
    """The results for one `setup`, with these versions of torch and Triton and this source of the kernels."""

    def __init__(self, cache_dir: Path, setup: str) -> None:
        self._directory = cache_dir / "tuning"
        source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        versions = torch.__version__, torch.version.cuda, torch.version.hip, triton.__version__
        self._key = repr((setup, versions, xxhash.xxh3_128_hexdigest(source)))

    def read(self, shape: MatmulShape) -> Winners:
        """Returns a shape's results. A missing or damaged file has none."""
        payload = read_checked(*self._path_and_key(shape))
        return {} if payload is None else dict(json.loads(payload))

    def update(self, shape: MatmulShape, winners: Winners) -> None:
        """Adds to a shape's results. If the file cannot be written, the next start tunes again."""
        payload = json.dumps(list((self.read(shape) | winners).items()))
        with contextlib.suppress(OSError):
            self._directory.mkdir(mode=0o700, exist_ok=True)
            write_checked(*self._path_and_key(shape), payload.encode())

    def _path_and_key(self, shape: MatmulShape) -> tuple[Path, str]:
        key = f"{self._key} {shape!r}"
        return self._directory / xxhash.xxh3_128_hexdigest(key.encode()), key
