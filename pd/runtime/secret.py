"""Finds the cluster secret. It is never a flag, so that it shows in no list of processes."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pd.config.settings import ClusterSettings
from pd.errors import StartupError
from pd.files import cache_directory, other_writers, read_text
from wire.transports.sockets import is_loopback

SECRET_VARIABLE = "PD_SECRET"
SHORTEST = 16
"""A recorded handshake lets guesses be tried offline."""


def load_secrets(settings: ClusterSettings, hosts: Iterable[str]) -> tuple[str, ...]:
    """One secret, or two during a rotation, for a process that listens on or dials these hosts."""
    if settings.secret_file is not None:
        return _parse(read_text(settings.secret_file), str(settings.secret_file))
    if os.environ.get(SECRET_VARIABLE):
        return _parse(os.environ[SECRET_VARIABLE], SECRET_VARIABLE)

    for host in hosts:
        if not is_loopback(host):
            raise StartupError(
                f"{host} is not a loopback address, so the cluster needs a secret: make one with "
                f"`openssl rand -hex 32`, and give it to every process with --secret-file or {SECRET_VARIABLE}"
            )
    path = _own_secret(cache_directory(settings.cache_dir))
    return _parse(read_text(path), str(path))


def _parse(text: str, source: str) -> tuple[str, ...]:
    found = tuple(text.split())
    if len(found) not in (1, 2):
        raise StartupError(f"{source} should hold one secret, or two during a rotation, and has {len(found)} words")
    if not all(secret.isprintable() for secret in found):
        raise StartupError(f"a secret in {source} is not text; try `openssl rand -hex 32`")
    if min(map(len, found)) < SHORTEST:
        raise StartupError(f"a secret in {source} is shorter than {SHORTEST} characters; try `openssl rand -hex 32`")
    return found


def _own_secret(cache: Path) -> Path:
    """Shared by this user's processes on this host. Of several that start at once, the first makes it."""
    path = cache / "secret"
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=cache) as draft:  # readable by this user alone
                draft.write(secrets.token_hex(32))
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    path.hardlink_to(draft.name)
        if cause := other_writers(path.stat()):
            raise StartupError(f"the secret {path} is not private: {cause}; delete it, or set {SECRET_VARIABLE}")
    except OSError as error:
        raise StartupError(f"cannot keep a secret in {cache}: {error.strerror}; set {SECRET_VARIABLE}") from error
    return path
