"""The hand-written sources in kernels/, which the wheel carries beside the package."""

from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent
# An editable install runs from the checkout, where kernels/ stands at the top.
KERNELS = (
    _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parents[1] / "kernels"
)


@cache
def kernel_source(name: str) -> str:
    return (KERNELS / name).read_text("utf-8")
