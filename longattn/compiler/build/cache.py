"""A store of build products by key, which any number of builds may share at once."""

import contextlib
import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

FOLDER_VARIABLE = "LONGATTN_CACHE"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def make_key(**inputs: object) -> str:
    """Digest everything that a product depends on. The inputs must be JSON values."""
    return sha256(json.dumps(inputs, sort_keys=True).encode())


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, so that it holds all of the old bytes or all of the new, come what may."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Cache:
    folder: Path

    @classmethod
    def default(cls) -> "Cache":
        return cls(Path(os.environ.get(FOLDER_VARIABLE) or "build/cache").resolve())

    def get(self, key: str) -> bytes | None:
        """Return a stored product. A damaged entry counts as a missing one."""
        try:
            entry = self._path(key).read_bytes()
        except FileNotFoundError:
            return None
        checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return data if hashlib.sha256(data).digest() == checksum else None

    def get_or_make(self, key: str, make: Callable[[], bytes]) -> bytes:
        """Return a product, making it unless it is stored or another build is making it."""
        with self._lock(key):
            data = self.get(key)
            if data is None:
                data = make()
                write_atomically(self._path(key), hashlib.sha256(data).digest() + data)
            return data

    def _path(self, key: str) -> Path:
        return self.folder / "entries" / key

    @contextlib.contextmanager
    def _lock(self, key: str) -> Iterator[None]:
        """The system drops this lock when its process ends, so a killed build blocks nobody."""
        path = self._path(key).with_suffix(".lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
