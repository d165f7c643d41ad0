"""The paged KV cache on the device, which grows with use, and the RoPE tables that grow with it."""

import ferrule as fr
from ferrule.llm._config import Config
from ferrule.llm._pages import PAGE, Pages
from ferrule.llm._rope import Rope
from ferrule.llm._tuning import TUNINGS

_MAX_ELEMENTS = 2**31 - 2**20  # in a tensor that an op takes
# Growing copies the cache and records every tape again, so it adds room to spare: this share of
# the cache and `Tuning.headroom` of the weights, and at least this many bytes.
_GROWTH, _LEAST_GROWTH = 1 / 8, 2 << 20
_RETENTION = 1 / 8  # until the cache has this share of the weights' size, it evicts no page


class Cache:
    """`budget` is the most bytes of keys and values, or None for half of what the weights leave."""

    def __init__(
        self, dev: fr.Device, c: Config, dtype: fr.DType, weight_bytes: int, budget: int | None
    ) -> None:
        self._dev, self._config, self._dtype = dev, c, dtype
        self._headroom = weight_bytes * TUNINGS[dev.backend].headroom
        page_elements = c.kv_heads * PAGE * c.head_dim
        self.page_bytes = 2 * len(c.layers) * page_elements * dtype.itemsize
        if budget is None:
            memory = dev.limits.max_buffer_bytes
            budget = max((memory - weight_bytes) // 2, memory // 8)
        if budget < self.page_bytes:
            raise ValueError(
                f"cache_bytes is {budget}, and one page of {PAGE} tokens takes {self.page_bytes}; "
                "raise it"
            )
        self.most_pages = min(budget // self.page_bytes, _MAX_ELEMENTS // page_elements)
        self.context = min(c.max_positions, self.most_pages * PAGE)
        self._evicts_from = min(weight_bytes * _RETENTION // self.page_bytes, self.most_pages)
        self.pages = Pages()
        self.keys, self.values = ([self._allocate(0) for _ in c.layers] for _ in "kv")
        self.tables: dict[Rope, fr.Tensor] = {}
        self.is_long = False  # which of LongRoPE's frequencies the tables and all pages have
        self.grow(0)

    def lacks(self, pages: int) -> int:
        """By how many pages to grow before `pages` are taken."""
        kept = self.pages.retained if self.pages.count < self._evicts_from else 0
        return max(pages + kept - self.pages.available, 0)

    def grow(self, more: int) -> None:
        """Makes room for `more` pages. No tape may hold the old tensors, so that each is freed."""
        spare = max(self._headroom + self.pages.count * self.page_bytes * _GROWTH, _LEAST_GROWTH)
        count = min(self.pages.count + more + int(spare) // self.page_bytes + 2, self.most_pages)
        for n in range(len(self.keys)):
            # If memory runs out, each layer's keys and values must still have one shape.
            self.keys[n], self.values[n] = (
                self._enlarged(self.keys[n], count),
                self._enlarged(self.values[n], count),
            )
            if self.pages.count:
                self._dev.empty_cache()
        # No sequence is longer than the cache.
        positions, dim = min(count * PAGE, self.context), self._config.head_dim
        self.tables = {
            rope: self._dev.tensor(rope.tables(positions, dim, self.is_long))
            for rope in {layer.rope for layer in self._config.layers}
        }
        self.pages.grow_to(count)

    def switch_frequencies(self) -> None:
        """Changes between LongRoPE's short and long frequencies, while no page is in use."""
        self.pages.evict_all()
        for rope, tables in self.tables.items():
            tables.write(rope.tables(tables.shape[1], self._config.head_dim, not self.is_long))
        self.is_long = not self.is_long

    def _allocate(self, pages: int) -> fr.Tensor:
        # Stray NaNs in a page's unused positions would slow attention down.
        c = self._config
        return self._dev.zeros((c.kv_heads, pages, PAGE, c.head_dim), self._dtype)

    def _enlarged(self, old: fr.Tensor, pages: int) -> fr.Tensor:
        new, used = self._allocate(pages), self.pages.count
        if used:
            cb = self._dev.command_buffer()
            for head in range(len(old)):  # a contiguous copy needs no kernel
                cb.copy(old[head, :used], new[head, :used])
            cb.commit().wait()
        return new
