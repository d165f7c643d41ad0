"""The host's account of the cache's pages: which are free, in use, or retained for their tokens."""

from collections import OrderedDict
from itertools import islice

import numpy as np
from numpy.typing import NDArray

PAGE = 16  # positions
_PAGE_BYTES = PAGE * np.dtype(np.int32).itemsize  # of a page's token ids
_START = -1  # stands for the page before a sequence's first

Tokens = NDArray[np.int32]


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class Pages:
    """Pages that hold a known prefix form a tree, in which a page's key is its parent and tokens.

    A sequence holds a whole path of the tree, and lets go of the deepest page first. So the page
    that has been retained longest is always a leaf, and evicting it orphans nothing.
    """

    def __init__(self) -> None:
        self.count = 0
        self._free: list[int] = []  # taken from the end
        self._by_key: dict[tuple[int, bytes], int] = {}
        self._keys: dict[int, tuple[int, bytes]] = {}
        self._holders: dict[int, int] = {}  # for each page of the tree that is in use
        self._retained: OrderedDict[int, None] = OrderedDict()  # the others, oldest first

    @property
    def retained(self) -> int:
        return len(self._retained)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._retained)

    def grow_to(self, count: int) -> None:
        self._free[:0] = range(count - 1, self.count - 1, -1)
        self.count = count

    def take(self, count: int) -> list[int]:
        """Takes at most `available` pages, and evicts retained ones only if it must."""
        self._evict(count - len(self._free))
        start = len(self._free) - count
        taken, self._free[start:] = self._free[start:], []
        return taken[::-1]

    def share(self, tokens: Tokens) -> list[int]:
        """Takes the pages that already hold the longest prefix of `tokens`."""
        data, path, page = tokens.tobytes(), list[int](), _START
        for start in range(0, len(data), _PAGE_BYTES):
            page = self._by_key.get((page, data[start : start + _PAGE_BYTES]), _START)
            if page == _START:
                break
            self._holders[page] = self._holders.get(page, 0) + 1
            self._retained.pop(page, None)
            path.append(page)
        return path

    def release(self, pages: list[int], tokens: Tokens) -> None:
        """Lets go of a sequence's `pages`, and retains those that are full of `tokens`."""
        # Another sequence may have added some of the same prefix to the tree meanwhile.
        known, full = self.share(tokens), len(tokens) // PAGE
        added = pages[len(known) : full]
        texts = tokens[len(known) * PAGE : full * PAGE].view(f"V{_PAGE_BYTES}").tolist()
        keys = list(zip([known[-1] if known else _START, *added], texts, strict=False))
        self._by_key.update(zip(keys, added, strict=True))
        self._keys.update(zip(added, keys, strict=True))
        self._retained.update(dict.fromkeys(reversed(added)))
        for page in reversed(known + pages[: len(known)] + pages[full:]):
            if page not in self._keys:
                self._free.append(page)
            elif holders := self._holders.pop(page) - 1:
                self._holders[page] = holders
            else:
                self._retained[page] = None

    def evict_all(self) -> None:
        self._evict(len(self._retained))

    def _evict(self, count: int) -> None:
        oldest = list(islice(self._retained, max(count, 0)))
        for page in oldest:
            del self._retained[page], self._by_key[self._keys.pop(page)]
        self._free += reversed(oldest)
