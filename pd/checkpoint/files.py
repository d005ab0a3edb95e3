"""Finds a model's files, in a local directory or on the Hugging Face Hub. What is in the cache needs no network.

A file that the cache lacks is absent only if the Hub has said so: now, in a 404 that the cache has recorded, or in the
list of files that `hf download` leaves. A cache may have no such record, and its model must still start offline. So
where the tokenizer is cached and no connection to the Hub can be made, optional files without a record count as absent.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from pd.errors import StartupError
from pd.files import is_writable, read_json

HUB_WAIT_S = 3.0
"""How long to wait for the Hub to say whether a cached model has a file."""

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
GENERATION_CONFIG = "generation_config.json"
TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
"""Maps each template file to its template's name. The later file wins. No request can choose any other name."""

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NO_CONNECTION = (errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)

log = logging.getLogger(__name__)


class ModelFiles:
    """The files of one model. Only `weights` downloads the weight files, so a router never holds them.

    Downloads go to Hugging Face's usual cache, or to `hub/` under pd's own cache if the usual one cannot be written.
    """

    def __init__(self, model: str, cache: Path, revision: str | None = None) -> None:
        self.model = model
        self._revision = revision
        self._fallback_cache = cache / "hub"
        self._hub_cache: Path | None = None  # It stays None for a local directory.
        self._hub_has_answered = False
        self._is_offline = False

        path = os.path.expanduser(model)  # noqa: PTH111 (pathlib's forms raise on odd names)
        if os.path.isdir(path):  # noqa: PTH112
            if revision is not None:
                raise StartupError(f"the model {model} is a directory, which has no revision {revision}")
            self.directory = Path(path).absolute()
        elif model.startswith((".", "/", "~")) or os.path.exists(path):  # noqa: PTH110
            raise StartupError(f"the model {model} is not a directory")
        else:
            self.directory = self._cached_snapshot() or self._fetch_snapshot()

    def config(self) -> dict[str, Any]:
        """Returns the contents of config.json."""
        return read_json(self._require("config.json"))

    def tokenizer(self) -> Path:
        """Returns the path of tokenizer.json, which is fetched after the optional files that go with it.

        `pd.checkpoint.tokenizer` makes the model's tokenizer from all of them.
        """
        names = [GENERATION_CONFIG, *TEMPLATE_FILES]
        if "added_tokens_decoder" not in self.optional_json(TOKENIZER_CONFIG):
            names += [SPECIAL_TOKENS_MAP, ADDED_TOKENS]
        for name in names:
            self.optional(name)
        return self._require(TOKENIZER)

    def optional(self, name: str) -> Path | None:
        """Returns a file's path as `find` does. If the tokenizer is cached and the Hub is unreachable, it does not
        fail.

        A file of which the cache has no record then counts as absent.
        """
        if self._is_unknown(name) and self._has_cached_tokenizer() and not self._ask_hub(name):
            return None
        path = self.find(name)
        if path is None and self._is_unknown(name):
            self._record_absence(name)
        return path

    def optional_json(self, name: str) -> dict[str, Any]:
        """Returns the contents of an optional JSON file, or an empty dict if it is absent."""
        path = self.optional(name)
        return {} if path is None else read_json(path)

    def weights(self) -> list[Path]:
        """Returns the paths of the safetensors files, and downloads those that are missing."""
        if (self.directory / _WEIGHTS).exists():
            return [self.directory / _WEIGHTS]
        index = self.find(_INDEX)
        if index is None:
            return [self._require(_WEIGHTS)]

        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards or not all(_is_plain_name(name) for name in shards.values()):
            raise StartupError(f"{index} needs a weight_map from tensors to the names of files beside it")
        return [self._require(name) for name in sorted(set(shards.values()))]

    def _has_cached_tokenizer(self) -> bool:
        has_config = (self.directory / TOKENIZER_CONFIG).exists() or self._is_on_hub(TOKENIZER_CONFIG) is False
        return has_config and (self.directory / TOKENIZER).exists()

    def _is_unknown(self, name: str) -> bool:
        """Returns whether a file of a Hub model is not cached, and the cache has no record of whether it exists."""
        return self._hub_cache is not None and not (self.directory / name).exists() and self._is_on_hub(name) is None

    def _is_on_hub(self, name: str) -> bool | None:
        """Returns whether the cache's records say that the Hub has a file, or None if there is no record."""
        if self._absence_marker(name).is_file():
            return False
        try:
            listed = get_cached_repo_tree(self.model, revision=self.directory.name, cache_dir=self._hub_cache)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return any(file.path == name for file in listed)

    def _absence_marker(self, name: str) -> Path:
        """Returns the path at which the Hub's client records a 404, beside `snapshots/COMMIT`."""
        return self.directory.parent.parent / ".no_exist" / self.directory.name / name

    def _record_absence(self, name: str) -> None:
        """Records a mirror's bare 404, which the Hub's client does not.

        This is for optional files only. A mirror may get a needed file later, and a record would stop every start.
        """
        marker = self._absence_marker(name)
        with suppress(OSError):  # With a read-only cache, the next start asks again.
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _ask_hub(self, name: str) -> bool:
        """Returns whether the Hub has the file, asking once without retries. With no network it returns False."""
        if self._is_offline:
            return False
        try:
            get_hf_file_metadata(hf_hub_url(self.model, name, revision=self.directory.name), timeout=HUB_WAIT_S)
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            if isinstance(error, _NO_CONNECTION) and not self._hub_has_answered:
                log.warning("the Hub cannot be reached, so %s is served from the files that are cached", self.model)
                self._is_offline = True
                return False
            if not _is_missing_file(error):
                raise StartupError(
                    f"{name} of the model {self.model} is not cached, and the Hugging Face Hub did not say whether it "
                    f"exists (try again, check HF_TOKEN, or set HF_HUB_OFFLINE=1 to go on without it): {_cause(error)}"
                ) from error
            self._hub_has_answered = True
            self._record_absence(name)
            return False
        self._hub_has_answered = True
        return True

    def _require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise StartupError(f"the model {self.model} has no {name}")
        return path

    def find(self, name: str) -> Path | None:
        """Returns a file's path, and downloads it if need be. Returns None only if the model is known to lack it."""
        if (self.directory / name).exists():
            return self.directory / name
        if self._hub_cache is None or self._is_on_hub(name) is False:
            return None
        if not is_writable(self._hub_cache):
            raise StartupError(f"{name} of {self.model} is not in {self._hub_cache}, which cannot be written")
        return self._download(name, revision=self.directory.name)

    def _cached_snapshot(self) -> Path | None:
        """Returns the model's snapshot directory if either cache has its config.json, and selects that cache."""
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
        """Selects a cache that can be written, downloads config.json into it, and returns the snapshot directory."""
        usual = Path(constants.HF_HUB_CACHE)
        self._hub_cache = usual if usual.is_absolute() and is_writable(usual) else self._fallback_cache
        config = self._download("config.json", revision=self._revision)
        if config is None:
            raise _unknown_model_error(self.model if self._revision is None else f"{self.model} at {self._revision}")
        return config.parent

    def _download(self, name: str, revision: str | None) -> Path | None:
        """Downloads a file. Returns None if the Hub says that it does not exist."""
        with _explain_hub_errors(self.model, name):
            try:
                path = Path(hf_hub_download(self.model, name, revision=revision, cache_dir=self._hub_cache))
            except errors.EntryNotFoundError as error:
                # A mirror's bare 404 comes wrapped, just as a network's failure does.
                if not (_is_missing_file(error) or _is_missing_file(error.__cause__)):
                    raise
                path = None
        self._hub_has_answered = True
        return path


def _is_missing_file(error: BaseException | None) -> bool:
    """Returns whether an error is a 404 for the file. A 404 for its repository or revision says nothing of the file."""
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND


def _cause(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _explain_hub_errors(model: str, name: str) -> Iterator[None]:
    """Turns the errors of a download into StartupErrors that say what to do."""
    try:
        yield
    except errors.GatedRepoError as error:
        advice = f"ask for access at https://huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN"
        raise StartupError(f"the model {model} is gated: {advice}") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"the model {model} has no such revision") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _unknown_model_error(model) from error
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise StartupError(
            f"{name} of the model {model} is not cached, and the Hugging Face Hub did not give it "
            f"(check the name and the network): {_cause(error)}"
        ) from error


def _unknown_model_error(model: str) -> StartupError:
    where = "neither a directory nor on the Hugging Face Hub with a config.json"
    return StartupError(f"the model {model} is {where}; if it is private, set HF_TOKEN")


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and name not in ("", "..")
