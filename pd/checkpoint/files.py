"""Finds a model's files, in a folder or on the Hugging Face Hub. What is in the cache needs no network."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from pd.errors import StartupError
from pd.folders import is_writable
from pd.textfiles import read_json

QUICK_WAIT_S = 1.0

_TEMPLATE = "chat_template.jinja"
_OPTIONAL = ("generation_config.json", "tokenizer_config.json", _TEMPLATE)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class ModelFiles:
    """Each method fetches only what it returns, so a router never holds weights."""

    def __init__(self, model: str, cache: Path, revision: str | None = None) -> None:
        self.model = model
        self._revision = revision
        self._fallback_cache = cache / "hub"
        self._hub_cache: Path | None = None

        path = os.path.expanduser(model)  # noqa: PTH111 (pathlib's forms raise on odd names)
        if os.path.isdir(path):  # noqa: PTH112
            if revision is not None:
                raise StartupError(f"the model {model} is a folder, which has no revision {revision}")
            self.folder = Path(path).absolute()
        elif model.startswith((".", "/", "~")) or os.path.exists(path):  # noqa: PTH110
            raise StartupError(f"the model {model} is not a folder")
        else:
            self.folder = self._cached_snapshot() or self._fetch_snapshot()

    def config(self) -> dict[str, Any]:
        return read_json(self._require("config.json"))

    def tokenizer(self) -> Path:
        """Also fetches the optional files. Other programs fill the Hub's cache too, and may have left those out."""
        is_cached = (self.folder / "tokenizer.json").exists()
        for name in _OPTIONAL:
            if name == _TEMPLATE and "chat_template" in self.optional_json("tokenizer_config.json") and is_cached:
                continue
            if not is_cached or self._hub_offers(name):
                self.find(name)
        return self._require("tokenizer.json")

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def weights(self) -> list[Path]:
        if (self.folder / _WEIGHTS).exists():
            return [self.folder / _WEIGHTS]
        index = self.find(_INDEX)
        if index is None:
            return [self._require(_WEIGHTS)]

        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards or not all(_is_plain_name(name) for name in shards.values()):
            raise StartupError(f"{index} needs a weight_map from tensors to the names of files beside it")
        return [self._require(name) for name in sorted(set(shards.values()))]

    def _hub_offers(self, name: str) -> bool:
        """One quick question about a missing file, since a cached model must start without a network."""
        if self._hub_cache is None or (self.folder / name).exists() or not is_writable(self._hub_cache):
            return False
        with suppress(Exception):  # The Hub's client lets its HTTP library's errors through.
            get_hf_file_metadata(hf_hub_url(self.model, name, revision=self.folder.name), timeout=QUICK_WAIT_S)
            return True
        return False

    def _require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise StartupError(f"the model {self.model} has no {name}")
        return path

    def find(self, name: str) -> Path | None:
        if (self.folder / name).exists():
            return self.folder / name
        if self._hub_cache is None:
            return None
        if not is_writable(self._hub_cache):
            raise StartupError(f"{name} of {self.model} is not in {self._hub_cache}, which cannot be written")
        return self._download(name, revision=self.folder.name)

    def _cached_snapshot(self) -> Path | None:
        for hub_cache in (Path(constants.HF_HUB_CACHE), self._fallback_cache):
            try:
                found = try_to_load_from_cache(self.model, "config.json", cache_dir=hub_cache, revision=self._revision)
            except (OSError, errors.HFValidationError):
                continue
            if isinstance(found, str):
                self._hub_cache = hub_cache
                return Path(found).parent
        return None

    def _fetch_snapshot(self) -> Path:
        usual = Path(constants.HF_HUB_CACHE)
        self._hub_cache = usual if usual.is_absolute() and is_writable(usual) else self._fallback_cache
        config = self._download("config.json", revision=self._revision)
        if config is None:
            raise _unknown(self.model if self._revision is None else f"{self.model} at {self._revision}")
        return config.parent

    def _download(self, name: str, revision: str | None) -> Path | None:
        with _explained(self.model, name):
            try:
                return Path(hf_hub_download(self.model, name, revision=revision, cache_dir=self._hub_cache))
            except errors.EntryNotFoundError as error:
                # A mirror's bare 404 comes wrapped, just as a network's failure does.
                answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
                if isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code == HTTPStatus.NOT_FOUND:
                    return None
                raise


@contextmanager
def _explained(model: str, name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        advice = f"ask for access at https://huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN"
        raise StartupError(f"the model {model} is gated: {advice}") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"the model {model} has no such revision") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _unknown(model) from error
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"{name} of the model {model} is not cached, and the Hugging Face Hub did not give it "
            f"(check the name and the network): {cause}"
        ) from error


def _unknown(model: str) -> StartupError:
    where = "neither a folder nor on the Hugging Face Hub with a config.json"
    return StartupError(f"the model {model} is {where}; if it is private, set HF_TOKEN")


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and name not in ("", "..")
