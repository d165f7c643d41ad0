"""The account of the KV cache's pages, against a record of what each page holds."""

import numpy as np
import pytest

from ferrule.llm._pages import PAGE, Pages, pages_for


@pytest.mark.parametrize("seed", range(4))
def test_a_page_is_shared_only_for_the_prefix_that_it_holds(seed):
    rng, pages = np.random.default_rng(seed), Pages()
    pages.grow_to(8)
    running, contents, shared = [], {}, 0

    def prefixes(tokens):
        return [tokens[: (n + 1) * PAGE].tolist() for n in range(pages_for(len(tokens)))]

    for step in range(3000):
        if step == 1000:
            pages.grow_to(14)
        # Few kinds of page, so that equal prefixes and equal pages after other prefixes abound.
        tokens = np.repeat(rng.integers(2, size=5, dtype=np.int32), PAGE)[: rng.integers(1, 80)]
        own = pages.share(tokens[:-1])
        lacking, shared = pages_for(len(tokens)) - len(own), shared + len(own)
        if lacking > pages.available:
            pages.release(own, tokens[:0])
        else:
            taken = pages.take(lacking)
            contents |= zip(taken, prefixes(tokens)[len(own) :], strict=True)
            running.append((own + taken, tokens))

        held = {page for own, _ in running for page in own}
        assert len(held) == pages.count - pages.available
        for own, tokens in running:
            assert [contents[page] for page in own] == prefixes(tokens)
        while running and rng.random() < 0.5:
            own, tokens = running.pop(rng.integers(len(running)))
            pages.release(own, tokens if rng.random() < 0.8 else tokens[:0])
    assert shared > 1000
