"""The host's account of the cache's pages: which are free, in use, or retained for their tokens."""

from collections import OrderedDict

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
        while len(self._free) < count:
            self._evict()
        return [self._free.pop() for _ in range(count)]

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
        known, data = self.share(tokens), tokens.tobytes()
        parent = known[-1] if known else _START
        for index in range(len(known), len(tokens) // PAGE):
            key, page = (
                (parent, data[index * _PAGE_BYTES : (index + 1) * _PAGE_BYTES]),
                pages[index],
            )
            self._by_key[key], self._keys[page], self._holders[page] = page, key, 1
            parent = page
        for page in reversed(known + pages):
            if page not in self._keys:
                self._free.append(page)
            elif holders := self._holders.pop(page) - 1:
                self._holders[page] = holders
            else:
                self._retained[page] = None

    def evict_all(self) -> None:
        while self._retained:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._retained.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        self._free.append(page)
