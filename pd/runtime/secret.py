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
MIN_SECRET_CHARS = 16
"""A shorter secret could be found by brute force from a recorded handshake."""


def load_secrets(settings: ClusterSettings, hosts: Iterable[str]) -> tuple[str, ...]:
    """Returns the secret, or two during a rotation, for a process that listens on or dials these hosts.

    It comes from --secret-file, or else from the environment. With neither, all the hosts must be loopback addresses,
    and a secret is generated in the cache directory.
    """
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
    path = _local_secret_file(cache_directory(settings.cache_dir))
    return _parse(read_text(path), str(path))


def _parse(text: str, source: str) -> tuple[str, ...]:
    """Splits text into one or two secrets, and checks them. An error names the source, and quotes no secret."""
    found = tuple(text.split())
    if len(found) not in (1, 2):
        raise StartupError(f"{source} should hold one secret, or two during a rotation, and has {len(found)} words")
    if not all(secret.isprintable() for secret in found):
        raise StartupError(f"a secret in {source} is not text; try `openssl rand -hex 32`")
    if min(map(len, found)) < MIN_SECRET_CHARS:
        raise StartupError(
            f"a secret in {source} is shorter than {MIN_SECRET_CHARS} characters; try `openssl rand -hex 32`"
        )
    return found


def _local_secret_file(cache: Path) -> Path:
    """Returns the file of the secret that this user's processes on this host share, and creates it if need be.

    Of several processes that start at once, the first one's secret wins.
    """
    path = cache / "secret"
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=cache) as temporary:  # readable by this user alone
                temporary.write(secrets.token_hex(32))
                temporary.flush()
                os.fsync(temporary.fileno())
                with contextlib.suppress(FileExistsError):
                    path.hardlink_to(temporary.name)
        if cause := other_writers(path.stat()):
            raise StartupError(f"the secret {path} is not private: {cause}; delete it, or set {SECRET_VARIABLE}")
    except OSError as error:
        raise StartupError(f"cannot keep a secret in {cache}: {error.strerror}; set {SECRET_VARIABLE}") from error
    return path
