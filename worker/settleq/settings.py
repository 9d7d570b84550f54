"""Configuration. An argument overrides the environment, which overrides the local stack's home."""

import os
import stat
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_data_path

from settleq.protocol.errors import ArgumentError, SetupError
from settleq.protocol.proofs import Keyring

_MAX_SOCKET_PATH_BYTES = 100


class Home:
    """The directory of the local stack that `settleq up` runs, and the paths of its files.

    `path` defaults to SETTLEQ_HOME, and then to the user's data directory.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        path = path or os.environ.get("SETTLEQ_HOME") or user_data_path("settleq")
        self.path = Path(path).expanduser().resolve()
        self.owner_keys_path = self.path / "owner.keys"
        self.lock_path = self.path / "up.lock"
        self.database_url = f"sqlite:///{quote(str(self.path / 'ledger.db'))}"

    @property
    def socket_path(self) -> Path:
        """The path of Redis's Unix socket.

        The kernel limits its length, so the socket of a deep home is in a private directory under
        /tmp. Raises `SetupError` if that directory exists and is not private.
        """
        socket_path = self.path / "redis.sock"
        if len(bytes(socket_path)) <= _MAX_SOCKET_PATH_BYTES:
            return socket_path
        socket_directory = Path(f"/tmp/settleq-{os.getuid()}")
        socket_directory.mkdir(mode=0o700, exist_ok=True)
        metadata = socket_directory.lstat()
        if metadata.st_uid != os.getuid() or metadata.st_mode != stat.S_IFDIR | 0o700:
            raise SetupError(
                f"The socket directory {socket_directory} is not private: you must own it, with"
                " mode 700. Choose a shorter SETTLEQ_HOME, which can contain the socket itself."
            )
        return socket_directory / f"{sha256(bytes(self.path)).hexdigest()[:16]}.sock"

    @property
    def redis_url(self) -> str:
        """The URL of the local stack's Redis."""
        return f"unix://{quote(str(self.socket_path))}"


class Settings:
    """The resolved settings. This is a plain class so that no `repr` exposes a URL's password.

    Each argument defaults to its variable: SETTLEQ_REDIS_URL, SETTLEQ_DATABASE_URL, SETTLEQ_QUEUE
    or SETTLEQ_HOME. The URLs then default to those of the local stack in `home`.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        database_url: str | None = None,
        queue: str | None = None,
        home: str | Path | None = None,
    ) -> None:
        self.home = Home(home)
        self.redis_url = redis_url or os.environ.get("SETTLEQ_REDIS_URL") or self.home.redis_url
        self.database_url = (
            database_url or os.environ.get("SETTLEQ_DATABASE_URL") or self.home.database_url
        )
        self.queue = queue or os.environ.get("SETTLEQ_QUEUE") or "settleq"

    def load_owner_keys(self) -> Keyring:
        """Load the owner keys from SETTLEQ_OWNER_KEYS or its file.

        Raises `SetupError` if they are unreadable or invalid, or if there are none, since every
        caller needs at least one.
        """
        text, source = _load_secret("SETTLEQ_OWNER_KEYS", self.home.owner_keys_path)
        try:
            keyring = Keyring.parse(text, source)
        except ArgumentError as error:  # The deployment supplied this text, not the caller.
            raise SetupError(str(error)) from None
        if not keyring.owner_ids:
            raise SetupError(
                "There are no owner keys. Set SETTLEQ_OWNER_KEYS to owner:secret, or run"
                " `settleq up` to generate a local key."
            )
        return keyring

    def load_artifact_keys(self) -> str:
        """Return the unparsed text of SETTLEQ_ARTIFACT_KEYS or its file, or "" if neither exists.

        Raises `SetupError` if the file is unreadable or the text is blank. Blank text indicates
        failed key provisioning, not a decision to store bodies unencrypted.
        """
        text, source = _load_secret("SETTLEQ_ARTIFACT_KEYS", self.home.path / "artifact.keys")
        if source and not text.strip():
            raise SetupError(f"{source} holds no key. Add an id:secret entry, or remove it.")
        return text


def _load_secret(variable: str, default_path: Path) -> tuple[str, str]:
    """Return the text of a secret and the name of its source, or two empty strings.

    The source is `variable`, or else the file that `{variable}_FILE` names, or else `default_path`.
    """
    if text := os.environ.get(variable):
        return text, variable
    configured_path = os.environ.get(f"{variable}_FILE")
    path = Path(configured_path or default_path).expanduser()
    # `os.access` does not raise if a service's user has no permission to enter the default home.
    if configured_path or os.access(path, os.F_OK):
        return _read_private_file(path), str(path)
    return "", ""


def _read_private_file(path: Path) -> str:
    try:
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & 0o077:
            raise SetupError(
                f"Other users can open {path}, which has mode {mode:o}. Run `chmod 600` on it."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
