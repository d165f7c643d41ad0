"""A checkpoint's files by name, and the errors of reading them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ferrule.errors import CheckpointError, Error, UnavailableError

_LFS_POINTER = b"version https://git-lfs"


def one_line(error: Exception) -> str:
    """What a library's exception says, without its line breaks."""
    return f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())


@contextmanager
def reading(what: object, fix: str = "correct the file, or download it again") -> Iterator[None]:
    """Turns a failure in the block into a `CheckpointError`: "cannot read {what}: ...; {fix}".

    It catches `Exception`, because the tokenizers library raises that very type.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise CheckpointError(f"cannot read {what}: {one_line(error)}; {fix}") from error


@contextmanager
def llm_extra() -> Iterator[None]:
    """Turns a failed import in the block into an `UnavailableError` with the pip command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"ferrule.llm needs the package {error.name}; run pip install 'ferrule[llm]'"
        ) from error


class Files:
    """The files of a model in a folder. `name` is the model as the user gave it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def has(self, file: str) -> bool:
        # A broken link counts, so that the link is reported and not passed over.
        return (self.folder / file).is_symlink() or (self.folder / file).is_file()

    def matching(self, pattern: str) -> list[str]:
        """The names of the files that match a glob pattern."""
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.glob(pattern))

    def path(self, file: str) -> Path:
        """Where the file's contents are."""
        path = self.folder / file
        if not self.has(file):
            raise self.lacks(file, "copy or download the whole model")
        with reading(path, "copy the model with `cp -L`, or download it again"):
            if not path.exists():
                raise ValueError(f"it is a link to {path.readlink()}, which is missing")
        with reading(path, "check its permissions"), path.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the file; run `git lfs pull` in {self.name}"
                )
        return path

    def lacks(self, file: str, fix: str) -> CheckpointError:
        """The error for a file that is needed and absent."""
        return CheckpointError(f"{self.name} has no {file}; {fix}")

    def text(self, file: str) -> str:
        with reading(path := self.path(file), "save it as UTF-8"):
            return path.read_text("utf-8-sig")

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the model has no such file."""
        if not self.has(file):
            return {}
        with reading(path := self.path(file)):
            if not isinstance(value := json.loads(path.read_bytes()), dict):
                raise ValueError("it is not a JSON object")
        return value
