import pytest

import ferrule as fr
from common import affine, bump, hold, reverse_tile, u32, values


def steps(x, *ks):
    for k in ks:
        x = 3 * x + k
    return x % 2**32


def chain(dev, x, size):
    icb = dev.indirect_command_buffer(size)
    for index in range(size):
        icb.set(index, affine, [x, x, index], 1, 1)
    return icb


@pytest.mark.parametrize("mode", ["auto", "always", "explicit"])
@pytest.mark.parametrize("taped", [False, True])
def test_ranges_run_in_order_and_are_ordered_with_their_neighbours(dev, mode, taped):
    x, cb = u32(dev, [1]), dev.command_buffer()
    icb = chain(dev, x, 6)
    with cb.binder(mode) as b:
        b.set_pipeline(affine)
        b.adopt_argument_table(dev.argument_table([x, x, 50]))
        b.optimize_icb(icb, 0, 6)
        b.dispatch_1d(1)
        b.execute_icb(icb, 0, 6)
        b.execute_icb(icb, 2, 2, inherit_arg_table=False)
        b.execute_icb(icb, 2, 2)
        b.dispatch_1d(1)
    assert cb.barriers() == 11
    cb.capture().replay() if taped else cb.commit()
    assert values(x) == [steps(1, 50, *range(6), 2, 3, 2, 3, 50)]
    assert (dev.stats().dispatches, dev.stats().barriers) == (12, 11)


def test_independent_commands_need_no_barrier(dev):
    x, icb, cb = dev.zeros((9, 1), fr.u32), dev.indirect_command_buffer(8), dev.command_buffer()
    for index in range(8):
        icb.set(index, bump, [x[index]], 1, 1)
    cb.dispatch(bump, [x[8]], 1)
    with cb.binder() as b:
        b.execute_icb(icb, 0, 8)
    assert cb.barriers() == 0
    cb.commit()
    assert x.numpy().all()


def test_commands_inherit_the_slots_of_each_execute(dev):
    x, y, icb = u32(dev, [1]), u32(dev, [2]), dev.indirect_command_buffer(2)
    icb.set(0, affine, None, 1, 1)
    icb.set(1, bump, None, 1, 1)
    for target, k in (x, 5), (x, 5), (y, 5), (x, 6), (x, 6), (x, 6):
        with dev.binder() as b:
            b.bind_tensor(target, 0)
            b.bind_tensor(target, 1)
            b.bind_u32(k, 2)
            b.execute_icb(icb, 0, 2)
    assert (values(x), values(y)) == ([steps(1, 6, 6, 7, 7, 7)], [12])
    with pytest.raises(fr.DispatchError, match="inherit_arg_table"), dev.binder() as b:
        b.execute_icb(icb, 0, 2, inherit_arg_table=False)
    with pytest.raises(fr.BindError, match="nothing is bound"), dev.binder() as b:
        b.execute_icb(icb, 0, 2)


def test_set_never_disturbs_recorded_work(dev):
    x, release = u32(dev, [1]), hold(dev)
    icb = chain(dev, x, 3)
    for k in 10, 20:
        with dev.binder() as b:
            b.execute_icb(icb, 0, 3)
            icb.set(1, affine, [x, x, k], 1, 1)
    del icb
    release()
    assert values(x) == [steps(1, 0, 1, 2, 0, 10, 2)]


def test_threadgroup_memory_inline_bytes_and_params(dev):
    x, icb, cb = u32(dev, range(32)), dev.indirect_command_buffer(3), dev.command_buffer()
    icb.set(0, reverse_tile, [x], 1, 32, threadgroup_memory=[128])
    icb.set(1, affine, [x, (7).to_bytes(4, "little"), 0], 1, 1)
    icb.set(2, affine, [x[1:], x[1:], fr.Param("k")], 1, 1)
    with dev.binder() as b:
        b.execute_icb(icb, 0, 2)
    with cb.binder() as b:
        b.execute_icb(icb, 2, 1)
    cb.capture().replay(k=1)
    assert values(x) == [21, 91, *range(29, -1, -1)]


@pytest.mark.parametrize("method", ["execute_icb", "optimize_icb"])
def test_bad_ranges_are_refused(dev, backend, method):
    x, icb = u32(dev, [0]), dev.indirect_command_buffer(4)
    icb.set(0, bump, [x], 1, 1)
    foreign = fr.Device(backend).indirect_command_buffer(1)
    cases = [(0, 0), (4, 1), (1, 4), (-1, 2), (2**64 - 1, 2), (1, 2**64 - 1), (0, 2**200)]
    refusals = [("within this indirect command buffer's 4", icb, *case) for case in cases]
    refusals += [("1 of this .* never set", icb, 0, 2), ("another device", foreign, 0, 1)]
    for message, *arguments in refusals:
        with pytest.raises(fr.DispatchError, match=message), dev.binder() as b:
            b.execute_icb(icb, 0, 1)
            getattr(b, method)(*arguments)
    assert values(x) == [0]


def test_a_refused_set_keeps_the_old_command(dev):
    x = u32(dev, [1])
    icb = chain(dev, x, 1)
    with pytest.raises(fr.DispatchError, match=r"command 1 .* 0 to 0"):
        icb.set(1, bump, [x], 1, 1)
    with pytest.raises(fr.BindError, match="takes 1 arguments"):
        icb.set(0, bump, [x, x], 1, 1)
    with pytest.raises(fr.DispatchError, match="5000 threads"):
        icb.set(0, bump, None, 1, 5000)
    for size in 0, -1, 2**22 + 1:
        with pytest.raises(fr.DispatchError, match="1 to 4194304"):
            dev.indirect_command_buffer(size)
    with dev.binder() as b:
        b.execute_icb(icb, 0, len(icb))
    assert values(x) == [3]
