"""Reads safetensors files: a length of 8 bytes, a JSON header of that length, then the tensors."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.llm._files import reading

# NumPy has no bf16, and importing ml_dtypes for it would take longer than loading a small model.
BF16_BITS = np.dtype(np.uint16)
FLOATS: dict[str, np.dtype[Any]] = {
    "BF16": BF16_BITS,
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FIX = "download or save it again"


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor is. `dtype` is the format's name for its type, and `offset` is in the file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self) -> NDArray[Any]:
        """The floats, mapped and not copied. Their pages leave the process with the array."""
        with reading(self.path, _FIX):
            mapped = np.memmap(self.path, FLOATS[self.dtype], "c", self.offset, self.shape)
        # Early writers of the format did not pad the header, which leaves the tensors misaligned.
        return np.require(mapped, np.float32 if self.dtype == "F64" else None, ["A", "E"])


def widened(array: NDArray[Any]) -> NDArray[np.float32]:
    """What `StoredTensor.read` gives, as f32."""
    if array.dtype == BF16_BITS:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a file, by name. It reads only the header."""
    with reading(path, _FIX), path.open("rb") as file:
        size, prefix = path.stat().st_size, file.read(8)
        if prefix.startswith(b"GGUF"):
            raise ValueError("it is a GGUF file under another name")
        start = 8 + int.from_bytes(prefix, "little")
        if start > _MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file")
        _check_size(size, start)
        header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        _check_size(size, start + max((t["data_offsets"][1] for t in header.values()), default=0))

        tensors = {}
        for name, entry in header.items():
            dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            if dtype in FLOATS and end - begin != math.prod(shape) * FLOATS[dtype].itemsize:
                raise ValueError(f"{name} has {end - begin} bytes for {dtype} of shape {shape}")
            tensors[name] = StoredTensor(path, dtype, tuple(shape), start + begin)
        return tensors


def _check_size(size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(f"it is truncated, with {size:,} bytes of at least {needed:,}")
