"""Strided views: their shapes, and that whatever takes a tensor takes a view as NumPy would."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import ferrule as fr
from common import capture, hold, run, saxpy
from programs import seeds
from views import random_shape, random_values, random_view, random_view_of


@fr.kernel
def flat_mix(x: fr.In[fr.i32], out: fr.InOut[fr.i32]):
    """Each element gets its number in C order too, so a wrong order shows."""
    i = fr.global_id()
    out[i] += 3 * x[len(x) - 1 - i] + i


@fr.kernel
def ranked_mix(x: fr.In[fr.i32, 3], out: fr.InOut[fr.i32, 3]):
    i, j, k = fr.global_id(2), fr.global_id(1), fr.global_id(0)
    out[i, j, k] += 3 * x[i, j, x.shape[2] - 1 - k] + j


def counting(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def random_key(rng, shape):
    def part(extent):
        if extent and rng.random() < 0.3:
            return int(rng.integers(-extent, extent))
        start, stop = (None if rng.random() < 0.4 else int(rng.integers(-12, 12)) for _ in "ab")
        return slice(start, stop, rng.choice([None, None, 1, 2, 3, 20]))

    key = [part(extent) for extent in shape]
    first, end = sorted(rng.integers(0, len(key) + 1, 2))
    key[first:end] = [...]
    if rng.random() < 0.3:
        key.insert(rng.integers(0, len(key) + 1), None)
    return tuple(key)


def test_chains_of_views_equal_numpys(dev):
    for seed in seeds(400):
        rng = np.random.default_rng(seed)
        base = array = counting(random_shape(rng, rng.integers(1, 5), longest=12))
        tensor = dev.tensor(array)
        for _ in range(4):
            choice = rng.integers(5)
            if choice < 2:
                key = random_key(rng, array.shape)
                tensor, array = tensor[key], array[key]
            elif choice == 2:
                order = rng.permutation(array.ndim)
                tensor, array = tensor.permute(*order.tolist()), array.transpose(order)
            elif choice == 3:
                shape = (2, *(3 if extent == 1 else extent for extent in array.shape))
                tensor, array = tensor.broadcast_to(shape), np.broadcast_to(array, shape)
            else:
                factor = rng.choice([d for d in range(1, 13) if array.size % d == 0])
                shape = [(factor, array.size // factor), (*array.shape[:-2], -1)][
                    array.size > 0 and rng.random() < 0.5
                ]
                try:
                    array = np.reshape(array, shape, copy=False)
                except ValueError:
                    with pytest.raises(fr.BindError, match=r"contiguous\(\)"):
                        tensor.reshape(shape)
                    continue
                tensor = tensor.reshape(shape)
            assert_array_equal(tensor.numpy(), array, strict=True)
            assert (tensor.is_contiguous, tensor.nbytes) == (array.flags.c_contiguous, array.nbytes)
            if array.size:
                assert tensor.offset == array.ctypes.data - base.ctypes.data
                moving = [axis for axis, extent in enumerate(array.shape) if extent > 1]
                assert [tensor.strides[a] for a in moving] == [array.strides[a] for a in moving]
                assert tensor.read_only == (np.unique(array).size < array.size)


def test_overlaps_and_read_only_are_exact_for_any_strides():
    """Imported views need not come from slicing, so their axes may interleave."""
    memory, numbers = np.zeros(400, np.uint16), np.arange(400, dtype=np.uint16)
    with fr.Device("cpu") as cpu:
        for seed in seeds(1500):
            rng, tensors, elements = np.random.default_rng(seed), [], []
            for rank in rng.integers(1, 4, 2):
                start, layout = (
                    rng.integers(20),
                    (rng.integers(1, 6, rank), 2 * rng.integers(0, 24, rank)),
                )
                tensors.append(cpu.from_dlpack(as_strided(memory[start:], *layout)))
                elements.append(as_strided(numbers[start:], *layout).ravel().tolist())
                assert tensors[-1].read_only == (len(set(elements[-1])) < len(elements[-1]))
            assert tensors[0].overlaps(tensors[1]) == bool(set(elements[0]) & set(elements[1]))


def test_overlaps_counts_bytes_and_is_quick_on_large_views(dev):
    x = dev.empty(1 << 26, fr.u8)
    assert not x[::4].overlaps(x[1::6])
    assert x[::4].overlaps(x[2::6])
    assert not x.view(fr.u16)[::2].overlaps(x[3::4])
    assert x.view(fr.u16)[::2].overlaps(x[1::4])
    m = x[: 8191 * 8191].reshape(8191, 8191)
    assert not m[::2, ::2].overlaps(m[::3, 1::2])
    assert m[::2, ::2].overlaps(m.T[4::6, 6::3])


@pytest.mark.parametrize("seed", seeds(12))
def test_kernels_take_any_view(dev, seed):
    rng = np.random.default_rng(seed)
    shape = (*random_shape(rng, 2, longest=4), int(rng.choice([1, 5, 32, 77])))
    x = random_view(dev, rng, shape, fr.i32, broadcasts=True)
    out = random_view(dev, rng, shape, fr.i32)
    if seed % 2:
        flat_mix[out.tensor.size](x.tensor, out.tensor)
        out.array += (3 * x.array.ravel()[::-1] + np.arange(x.array.size)).reshape(shape)
    else:
        ranked_mix[shape[::-1]](x.tensor, out.tensor)
        out.array += 3 * x.array[..., ::-1] + np.arange(shape[1])[:, None]
    out.check()
    x.check()


@fr.kernel(workgroup_size=32)
def every_access(x: fr.In[fr.i32], rows: fr.InOut[fr.i32, 2], counts: fr.InOut[fr.i32]):
    i = fr.global_id()
    fr.prefetch(x, i + 1000)
    fr.store(rows, (i, 1), fr.load(x, 3 * i, 4) + fr.load(rows, (i, 1), 4))
    fr.atomic_add(counts, i % 6, fr.simd_sum(x[i]))


@pytest.mark.parametrize("transposed", [False, True])
def test_vectors_and_atomics_follow_the_strides(dev, transposed):
    arrays = [np.arange(n * 80, dtype=np.int32).reshape(n, 80) for n in (20, 80, 2)]
    tensors = [dev.tensor(array) for array in arrays]

    def views(x, rows, counts):  # a vector of `x` may pass from one row to the next
        return x[:, 2:7], (rows.T if transposed else rows)[:32, 3:9], counts[:, ::30]

    every_access[32](*views(*tensors))
    x, rows, counts = views(*arrays)
    rows[:, 1:5] += [x.ravel()[3 * i : 3 * i + 4] for i in range(32)]
    counts += (np.bincount(np.arange(32) % 6) * x.ravel()[:32].sum()).reshape(2, 3)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_array_equal(tensor.numpy(), array)


def test_strides_are_run_time_values(dev):
    x, y = dev.ones((64, 64)), dev.zeros(6)
    saxpy[6](x[:2, :3], y, 1)
    before = dev.stats()
    for view in x[5:8, 1:3], x[::9, :3][:2], dev.ones((2, 1, 100))[..., 7:10]:
        saxpy[6](view, y, 1)
    assert dev.stats().compiles == before.compiles
    assert y.tolist() == [4] * 6


def test_a_flat_array_divides_exactly_up_to_the_largest_index(dev):
    @fr.kernel
    def pick(x: fr.In[fr.i32], at: fr.In[fr.i32], out: fr.Out[fr.i32]):
        out[fr.global_id()] = x[at[fr.global_id()]]

    for width in 2, 3, 7, 641, 4096, 4097, 46341, 1_000_003:
        rows = (2**31 - 1) // width
        view = dev.arange(width, dtype=fr.i32).broadcast_to((rows, width))
        at = np.array(
            [0, width - 1, width, (rows - 1) * width - 1, (rows - 1) * width, view.size - 1]
        )
        out = dev.empty(len(at), fr.i32)
        pick[len(at)](view, dev.tensor(at, fr.i32), out)
        assert out.tolist() == (at % width).tolist()


def test_a_view_of_many_axes_and_a_wide_index(dev):
    @fr.kernel(index=fr.i64)
    def gather(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
        out[fr.global_id()] = x[fr.global_id()]

    array, out = counting((2,) * 9 + (3,)), dev.empty(1536)
    gather[1536](dev.tensor(array).T, out)
    assert_array_equal(out.numpy(), array.T.ravel())


@pytest.mark.slow
def test_a_small_view_may_span_more_than_2_to_the_31_elements(dev):
    @fr.kernel
    def swap(x: fr.InOut[fr.u8], y: fr.InOut[fr.u8, 2]):
        i = fr.global_id()
        x[i], y[i // 2, i % 2] = y[i // 2, i % 2], x[i]

    huge = dev.empty((5, 2**29 + 64), fr.u8)
    x, y = huge[:, 5:7], huge[:, -4::2]
    x.write(np.arange(10))
    y.write(np.arange(10, 20))
    swap[10](x, y)
    assert x.contiguous().reshape(-1).tolist() == [*range(10, 20)]
    assert y.numpy().ravel().tolist() == [*range(10)]


def test_a_bounds_error_names_the_axis_and_touches_no_gap(dev):
    base = dev.zeros((4, 4, 8), fr.i32)
    view = base[:, :, :5].permute(1, 2, 0)
    with pytest.raises(fr.KernelError, match=r"index 5 .* \(axis 1\), whose length is 5"):
        ranked_mix[4, 6, 4](dev.ones((4, 5, 4), fr.i32), view).wait()
    with pytest.raises(
        fr.KernelError, match="index 80 is out of bounds for out, whose length is 80"
    ):
        flat_mix[81](dev.ones(81, fr.i32), view).wait()
    assert not base.numpy()[:, :, 5:].any()


def test_a_hazard_is_found_through_a_view(dev):
    x, cb = dev.ones((8, 8)), dev.command_buffer()
    cb.dispatch(saxpy, [x[0], x[1:, 3:].T[0], 1], 7)
    cb.dispatch(saxpy, [x[7], x[0], 10], 8)
    cb.dispatch(saxpy, [dev.ones((2, 8))[:, ::2], dev.ones((2, 8))[:, 1::2], 1], 8)
    assert cb.explain().levels == [[0, 2], [1]]
    cb.commit()
    assert x[0].tolist() == [11, 11, 11, 21, 11, 11, 11, 11]


# Copies, fills and the host


@pytest.mark.parametrize("dtype", [fr.f32, fr.bool_])
def test_random_copies_and_fills(dev, dtype):
    for seed in seeds(30 if dtype is fr.f32 else 6):
        rng = np.random.default_rng(seed)
        shape = random_shape(rng, rng.integers(1, 4), longest=12)
        source = random_view(dev, rng, shape, dtype, broadcasts=True)
        target = random_view(dev, rng, shape[::-1] if seed % 5 == 0 else shape, dtype)
        filled = random_view(dev, rng, shape, dtype)
        with dev.command_buffer() as cb:
            cb.copy(source.tensor, target.tensor)
            cb.fill(filled.tensor, 1)
        target.array[...] = source.array.reshape(target.array.shape)
        filled.array[...] = 1
        for twin in source, target, filled:
            twin.check()


@pytest.mark.parametrize("dtype", [fr.u8, fr.bf16, fr.f32, fr.i64])
def test_transposing_copies_keep_every_bit(dev, dtype):
    rng = np.random.default_rng(0)
    for shape, order in (
        ((130, 67), (1, 0)),
        ((3, 64, 2, 9), (2, 0, 3, 1)),
        ((70, 3, 128), (2, 1, 0)),
    ):
        bits = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(f"u{dtype.itemsize}")[
            ..., 0
        ]
        moved = dev.tensor(bits).view(dtype).permute(order).contiguous()
        assert moved.is_contiguous
        assert_array_equal(moved.view(bits.dtype).numpy(), bits.transpose(order))


def test_overlapping_copies_act_as_numpys(dev):
    overlapped = 0
    for seed in seeds(30):
        rng = np.random.default_rng(seed)
        mirror, shape = counting(2000), random_shape(rng, 2, longest=10)
        base = dev.tensor(mirror)
        source, target = (random_view_of(rng, base, mirror, shape) for _ in range(2))
        overlapped += source.tensor.overlaps(target.tensor)
        with dev.command_buffer() as cb:
            cb.copy(source.tensor, target.tensor)
        target.array[...] = source.array.copy()
        target.check()
    assert overlapped >= 10
    square = dev.tensor(counting((100, 100)))
    square[...] = square.T
    assert_array_equal(square.numpy(), counting((100, 100)).T)


def test_a_copy_between_a_view_and_a_buffer_and_its_count(dev):
    x, raw = dev.tensor(counting((2, 3))), dev.buffer(24)
    with dev.command_buffer() as cb:
        cb.copy(x.T, raw)
        cb.fill(x[:, ::2], -1)
    assert raw.view(fr.f32, 6).tolist() == [0, 3, 1, 4, 2, 5]
    assert x.tolist() == [[-1, 1, -1], [-1, 4, -1]]
    assert dev.stats().dispatches == 0


@pytest.mark.parametrize("when", ["idle", "queued", "unordered"])
def test_host_writes_leave_the_gaps(dev, when):
    for seed in seeds(8 if when == "queued" else 60):
        rng = np.random.default_rng(seed)
        dtype = fr.f32 if when == "queued" else [fr.u8, fr.bf16, fr.f32, fr.i64][seed % 4]
        view = random_view(dev, rng, random_shape(rng), dtype)
        data, before = random_values(rng, view.array.shape, dtype), view.mirror.copy()
        if when == "queued":
            release, seen = hold(dev), view.base.astype(dtype)
        view.tensor.write(data, ordered=when != "unordered")
        view.array[...] = data
        data[...] = 0
        if when == "queued":
            release()
            assert_array_equal(seen.numpy(), before)
        view.check()
        assert_array_equal(view.tensor.numpy(), view.array, strict=True)


def test_a_write_may_come_from_the_views_own_memory(dev):
    x = dev.arange(8)
    x[::2] = np.from_dlpack(x, device="cpu")[:4]
    assert x.tolist() == [0, 1, 1, 3, 2, 5, 3, 7]


def test_a_write_is_refused_only_for_the_bytes_that_open_work_binds(dev):
    x, cb = dev.zeros((4, 2)), dev.command_buffer()
    cb.fill(x[:, 0], 1)
    x[:, 1].write(2)
    x[2, 1] = 3
    for bound in x[1:, 0], x[3, 0], x:
        with pytest.raises(fr.StateError, match="open command buffer"):
            bound.write(9)
        with pytest.raises(fr.StateError, match="open command buffer"):
            bound[...] = dev.ones(())
    cb.commit()
    assert x.tolist() == [[1, 2], [1, 2], [1, 3], [1, 2]]


def test_huge_strides_are_imported_only_on_an_axis_of_one_element():
    torch = pytest.importorskip("torch")
    with fr.Device("cpu") as dev:
        lone = torch.arange(4).as_strided((1, 2), (2**62, 2))
        assert dev.from_dlpack(lone).tolist() == [[0, 2]]
        with pytest.raises(BufferError, match="spans more than"):
            dev.from_dlpack(np.lib.stride_tricks.as_strided(np.arange(4), (5,), (2**62,)))


def test_random_views_cross_dlpack_with_numpy(dev):
    for seed in seeds(40):
        rng = np.random.default_rng(seed)
        view = random_view(dev, rng, random_shape(rng), fr.i16, broadcasts=True)
        exported = np.from_dlpack(view.tensor, device="cpu")
        assert_array_equal(exported, view.array, strict=True)
        again = dev.from_dlpack(view.tensor.__dlpack__(max_version=(1, 0)))
        assert_array_equal(again.numpy(), view.array, strict=True)
        assert again.read_only == view.tensor.read_only
        if not dev._traits.shares_host_memory or not view.array.flags.writeable:
            continue
        exported[...] = 7
        dev.from_dlpack(view.array).write(7)
        assert (view.array == 7).all()
        view.check()


# Tapes and indirect command buffers


def test_rebind_moves_a_view_and_leaves_its_interleaved_neighbour(dev):
    old, new = dev.tensor(counting((4, 3, 2))), dev.tensor(-counting((4, 3, 2)))
    total, cb = dev.zeros(8), dev.command_buffer()
    cb.dispatch(saxpy, [old[:, 0], total, 1], 8)
    cb.dispatch(saxpy, [old[1::2, 0].T, total, 10], 4)
    cb.dispatch(saxpy, [old[:, 1], total, 100], 8)
    tape = cb.capture()

    def replayed(first, second):
        total.write(0)
        tape.replay()
        expected = first.numpy().ravel() + 100 * second.numpy().ravel()
        expected[:4] += 10 * first.numpy()[1::2].T.ravel()
        assert_array_equal(total.numpy(), expected)

    tape.rebind(old[:, 0], new[:, 2])
    replayed(new[:, 2], old[:, 1])
    tape.rebind([(new[:, 2], old[:, 1]), (old[:, 1], old[:, 0])])
    replayed(old[:, 1], old[:, 0])
    tape.rebind(old, new)
    replayed(new[:, 1], new[:, 0])
    with pytest.raises(fr.BindError, match=r"equal strides.*has strides \(24, 4\).*is contiguous"):
        tape.rebind(new[:, 0], dev.zeros((4, 2)))
    with pytest.raises(fr.BindError, match="straddles"):
        tape.rebind(new[:, :2, 0], old[:, :2, 0])
    with pytest.raises(fr.BindError, match="binds nothing"):
        tape.rebind(new[:, 2], old[:, 2])
    replayed(new[:, 1], new[:, 0])


def test_rebind_holds_exactly_the_views_inside_it():
    with fr.Device("cpu") as cpu:
        mirror, outcomes = np.arange(3000, dtype=np.float32), set()
        base, other = cpu.tensor(mirror), cpu.tensor(mirror)
        for seed in seeds(300):
            rng, shape = np.random.default_rng(seed), (5, 6)
            moved = random_view_of(rng, base, mirror, shape)
            target = random_view_of(np.random.default_rng(seed), other, mirror, shape)
            if seed % 2:
                bound = moved.tensor[:: rng.integers(1, 4), rng.integers(3) :: rng.integers(1, 4)]
            else:
                bound = random_view_of(rng, base, mirror, (2, 1)).tensor
            cb = cpu.command_buffer()
            cb.fill(bound, 0)
            inside = np.isin(bound.numpy(), moved.array)
            outcomes.add(
                refusal := None if inside.all() else "straddles" if inside.any() else "nothing"
            )
            if refusal:
                with pytest.raises(fr.BindError, match=refusal):
                    cb.capture().rebind(moved.tensor, target.tensor)
            else:
                cb.capture().rebind(moved.tensor, target.tensor)
        assert len(outcomes) == 3


def test_a_rebound_copy_may_come_to_overlap(dev):
    array = counting((40, 41))
    a, b, cb = dev.tensor(array), dev.zeros((40, 41)), dev.command_buffer()
    cb.copy(a[:, 1:].T, b[:, :40])
    tape = cb.capture()
    tape.rebind(b[:, :40], a[:, :40])
    tape.replay()
    array[:, :40] = array[:, 1:].T.copy()
    assert_array_equal(a.numpy(), array)
    b.write(array)
    tape.rebind(a, b)
    tape.replay()
    array[:, :40] = array[:, 1:].T.copy()
    assert_array_equal(b.numpy(), array)


def test_params_pipelines_programs_and_icbs_take_views(dev):
    x, y = dev.tensor(counting((4, 4))), dev.zeros((4, 8))
    capture(dev, dev.pipeline(saxpy), [x.T, y[:, ::2], fr.Param("a")], fr.Param("n")).replay(
        a=1, n=16
    )
    run(dev, saxpy.program, [fr.Read(x.T), fr.Write(y[:, ::2]), 10], 16)
    run(dev, saxpy, [fr.Same(1, 0), y[:, ::2], 1], 16)
    icb = dev.indirect_command_buffer(1)
    icb.set(0, saxpy, [x.T, y[:, ::2], 100], groups=1, threads=16)
    with dev.binder() as b:
        b.execute_icb(icb, 0, 1)
    assert_array_equal(y[:, ::2].numpy(), 122 * counting((4, 4)).T)
    assert not y[:, 1::2].numpy().any()


def test_a_program_that_declares_strides_takes_contiguous_tensors_too(dev):
    declared = [fr.ir.DeclareStrides("x", 3), fr.ir.DeclareStrides("y", 1)]
    program = fr.ir.Program(saxpy.program.buffers, (64, 1, 1), [*declared, *saxpy.program.entry])
    y = dev.zeros(6)
    run(dev, program, [dev.tensor(counting(6)), y, 1], 6)
    run(dev, program, [dev.tensor(counting((2, 3))).T, y, 10], 6)
    assert y.tolist() == [0, 31, 12, 43, 24, 55]


# Refusals


def test_bad_views_are_refused_with_the_fix(dev):
    x = dev.zeros((4, 6))
    for make, message in [
        (lambda: x[:, ::-1], "axis 1 has step -1.*positive step"),
        (lambda: x.permute(0, 0), r"\(0, 0\).*each of them once"),
        (lambda: x.permute(0, -3), "each of them once"),
        (lambda: x.broadcast_to((4, 12)), r"\(4, 6\) does not broadcast to \(4, 12\)"),
        (lambda: x.broadcast_to(6), "does not broadcast"),
        (lambda: x[0, 0].broadcast_to((2**40, 2**40)), "2\\^63 bytes"),
        (lambda: x.T.reshape(24), r"contiguous\(\)"),
        (lambda: x.T.view(fr.u8), r"contiguous\(\)"),
        (lambda: x[:, 1:5].view(fr.i64), r"contiguous\(\)"),
        (lambda: x[(None,) * 31], "33 axes"),
    ]:
        with pytest.raises(fr.BindError, match=message):
            make()
    with pytest.raises(IndexError, match="2 ellipses"):
        x[..., ...]
    with pytest.raises(TypeError, match="list or a mask"):
        x[np.array([0, 1])]
    assert x[:, 2:6].view(fr.i64).shape == (4, 2)
    assert x[2:1:-1].shape == (1, 6)
    with fr.Device("cpu") as cpu, pytest.raises(BufferError, match=r"backwards.*copy=True"):
        cpu.from_dlpack(counting(4)[::-1])
    assert dev.from_dlpack(counting(4)[::-1], copy=True).tolist() == [3, 2, 1, 0]


def test_a_broadcast_view_is_read_only(dev):
    x, cb = dev.ones(6), dev.command_buffer()
    wide = dev.zeros(3).broadcast_to((2, 3))
    for write in (
        lambda: cb.dispatch(saxpy, [x, wide, 1], 6),
        lambda: cb.copy(x, wide),
        lambda: cb.fill(wide, 1),
        lambda: wide.write(1),
        lambda: wide.__setitem__(..., x[:3]),
    ):
        with pytest.raises(fr.BindError, match="read-only, as its elements overlap"):
            write()
    assert wide.read_only and "0 commands" in repr(cb)


def test_what_takes_only_an_address_refuses_a_strided_view(dev):
    x = dev.zeros((4, 4))
    native = fr.NativeKernel(
        "idle",
        [fr.In[fr.f32]],
        metal="kernel void idle(device const float* x [[buffer(0)]]) {}",
        cuda='extern "C" __global__ void idle(const float* x) {}',
        cpu="void idle(const float* x, const FrGroup* group) {}",
    )
    with pytest.raises(fr.BindError, match=r"NativeKernel.*strided.*contiguous\(\)"):
        native[1](x.T)
    native[1](x.T.contiguous()).wait()
    with (
        pytest.raises(fr.BindError, match=r"slot 3 is a strided view.*contiguous\(\)"),
        dev.binder() as b,
    ):
        b.bind_tensor(x[:, :2], 3)
    with pytest.raises(fr.BindError, match="slot 0 is a strided view"):
        dev.argument_table([x.T])
    with pytest.raises(fr.BindError, match=r"byte offset.*slice the view"):
        saxpy[1](fr.Read(x.T, 4), x, 1)
