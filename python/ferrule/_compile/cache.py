"""The compile cache on disk.

An entry is one file, named by its key, that holds a checksum and then a kernel's binary or a
trial's verdict. The checksum covers the key too, so a file that was damaged, cut short or copied
under another name is a miss. Entries are renamed into place, so processes share the directory
without a lock. A failed read or write is never an error: the kernel is compiled again.

A kernel may also have a library: a second file with the bare binary, for the system's loader. It is
checked against the entry before each use, and is replaced only by a rename.
"""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from blake3 import blake3

MAX_BYTES = 4 << 30
MAX_ENTRY_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
# Other processes fill the cache too, so a process rescans it after writing this many bytes.
_MOST_BETWEEN_SCANS = 16 << 20
# The user may keep other files in the directory. Only files with a name like this are removed.
_ENTRY = re.compile(r"[0-9a-f]{64}\.(kernel|verdict|library)(\.[0-9a-f]{16}\.tmp)?")
_room: dict[Path, int] = {}  # bytes that this process may write to a directory before it rescans
Kind = Literal["kernel", "verdict"]


@dataclass(frozen=True)
class Usage:
    entries: int
    nbytes: int

    def __str__(self) -> str:
        kernels = "kernel" if self.entries == 1 else "kernels"
        return f"{self.entries} {kernels} ({self.nbytes / 2**20:.1f} MiB)"


def directory() -> Path | None:
    """The cache's directory, or None if that is under a home folder and the user has none."""
    if chosen := os.environ.get("FERRULE_CACHE_DIR"):
        expanded = os.path.expanduser(chosen)
        return None if expanded.startswith("~") else Path(expanded)
    import platformdirs

    try:
        default = platformdirs.user_cache_path("ferrule")
    except RuntimeError:  # no home; older platformdirs returns a relative "~" path instead
        return None
    return default if default.is_absolute() else None


def load(key: bytes, kind: Kind = "kernel") -> bytes | None:
    if (root := directory()) is None:
        return None
    path = root / f"{key.hex()}.{kind}"
    if (data := _read(path)) is None:
        return None
    checksum, image = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != blake3(image, key=key).digest():
        return None
    with suppress(OSError):
        os.utime(path)  # `trim` evicts by modification time
    return image


def store(key: bytes, image: bytes, kind: Kind = "kernel") -> None:
    if (root := directory()) is not None:
        _write(root / f"{key.hex()}.{kind}", blake3(image, key=key).digest() + image)


def library(key: bytes, image: bytes) -> Path | None:
    """The absolute path of a file that holds just `image`, and is the same in every process.

    None if there can be no such file, or if another user could replace it before it is loaded.
    """
    if (root := directory()) is None or (root := _private(root)) is None:
        return None
    path = root / f"{key.hex()}.library"
    if _read(path, os.O_NOFOLLOW) == image:
        return path
    return path if _write(path, image) else None


def _private(folder: Path) -> Path | None:
    """The folder's real path, if only this user and root can change what a name in it means."""
    try:
        folder = Path(os.path.realpath(folder))
        for each in folder, *folder.parents:
            status = each.stat()
            # In a sticky folder, such as /tmp, others can add names but cannot replace ours.
            is_guarded = each != folder and status.st_mode & stat.S_ISVTX
            is_open = status.st_mode & 0o022 and not is_guarded
            if is_open or status.st_uid not in (0, os.geteuid()):
                return None
    except OSError:
        return None
    return folder


def _read(path: Path, flags: int = 0) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags), "rb") as file:
            status = os.fstat(file.fileno())
            # An entry is code that we will run, so no one else may have been able to write it.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            return file.read(min(status.st_size, MAX_ENTRY_BYTES))
    except OSError:
        return None


def _write(path: Path, data: bytes) -> bool:
    """Renames a new file into place, and says whether that worked."""
    root, written = path.parent, True
    partial = root / f"{path.name}.{os.urandom(8).hex()}.tmp"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        partial.replace(path)
    except OSError:
        _remove(partial)
        written = False
    # A scan costs as much as a compile in a large cache, so a process scans only when its own
    # writes may have filled the room that it last saw.
    _room[root] = _room.get(root, 0) - len(data)
    if _room[root] < 0:
        _room[root] = min(trim(MAX_BYTES), _MOST_BETWEEN_SCANS)
    return written


def trim(nbytes: int) -> int:
    """Keeps the most recently used entries that fit in `nbytes`, and gives the room left."""
    entries = _entries()
    used = {path.name: status.st_mtime_ns for path, status in entries}

    def age(entry: tuple[Path, os.stat_result]) -> tuple[int, str]:
        # A library is never touched, lest macOS scan it again. It is as recent as its kernel.
        name = entry[0].name
        return -used.get(name.replace(".library", ".kernel"), used[name]), name

    for path, status in sorted(entries, key=age):
        nbytes -= max(status.st_size, 1)
        if nbytes < 0:
            _remove(path)
    return max(nbytes, 0)


def usage() -> Usage:
    entries = _entries()
    kernels = sum(".kernel" in path.name for path, _ in entries)
    return Usage(kernels, sum(status.st_size for _, status in entries))


def _entries() -> list[tuple[Path, os.stat_result]]:
    entries, root = [], directory()
    with suppress(OSError):
        for path in root.iterdir() if root else ():
            if _ENTRY.fullmatch(path.name):
                with suppress(OSError):  # another process removed it
                    entries.append((path, path.stat()))
    return entries


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
