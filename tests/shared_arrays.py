"""A kernel with as much static shared memory as a test asks for, whose arrays must not overlap."""

import numpy as np

import ferrule as fr

THREADS = 64


def mixer(static_bytes, dynamic_bytes):
    """Each thread sums what other threads wrote. `static_bytes` is a multiple of 16."""
    odd = 67  # bytes, padded to 80
    count, extra = (static_bytes - 80) // 4, dynamic_bytes // 4

    @fr.kernel(workgroup_size=THREADS)
    def mix(out: fr.Out[fr.u32]):
        me, total = fr.local_id(), fr.u32(0)
        small = fr.shared(fr.u8, odd)
        if extra:
            dynamic = fr.shared(fr.u32)
        large = fr.shared(fr.u32, count)
        for i in range(me, odd, THREADS):
            small[i] = fr.u8(i + 1)
        for i in range(me, count, THREADS):
            large[i] = fr.u32(3 * i + fr.group_id())
        if extra:
            for i in range(me, extra, THREADS):
                dynamic[i] = fr.u32(1000 * i)
        fr.barrier()
        for i in range(THREADS - 1 - me, odd, THREADS):
            total += fr.u32(small[i])
        for i in range(THREADS - 1 - me, count, THREADS):
            total += large[i]
        if extra:
            for i in range(THREADS - 1 - me, extra, THREADS):
                total += dynamic[i]
        out[fr.global_id()] = total

    return mix


def mixed(static_bytes, dynamic_bytes, groups):
    """What that kernel writes."""
    large, dynamic = 3 * np.arange((static_bytes - 80) // 4), 1000 * np.arange(dynamic_bytes // 4)
    return [
        sum(int(a[first::THREADS].sum()) for a in (np.arange(1, 68), large + group, dynamic))
        % 2**32
        for group in range(groups)
        for first in reversed(range(THREADS))
    ]
