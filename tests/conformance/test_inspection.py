"""The profiler, explanations and reprs."""

import json
from xml.etree import ElementTree

import pytest

import ferrule as fr
from common import affine, bump, capture, rounds_for, run, slow_sum, u32, values

HOSTILE = '</text><script>"&\\\x01\udcff'


def test_a_profile_times_each_command_wherever_it_came_from(dev, tmp_path):
    x, rounds, icb = u32(dev, [0, 1]), rounds_for(dev, 0.03), dev.indirect_command_buffer(2)
    tape = capture(dev, slow_sum, [x[:1], x[1:], fr.Param("rounds")], 1)
    for index in range(2):
        icb.set(index, fr.Kernel(bump.program, HOSTILE), [x], 1, 2)
    tape.replay(rounds=0)
    with dev.profile() as p:
        tape.replay(rounds=rounds)
        with dev.command_buffer() as cb:
            cb.copy(x[:1], x[1:])
            with cb.binder() as b:
                b.execute_icb(icb, 0, 2)
        with pytest.raises(fr.StateError, match="already"), dev.profile():
            pass
    tape.replay(rounds=0)
    assert values(x) == [3, 3]

    slow, *quick = p.timings
    places = [(t.name[:7], t.submission, t.level) for t in p.timings]
    assert places == [("slow_su", 0, 0), ("copy", 1, 0), ("</text>", 1, 1), ("</text>", 1, 2)]
    assert slow.duration > 3000 and all(t.start >= slow.duration - 0.01 for t in quick)
    assert str(p).splitlines()[1].split()[:2] == ["slow_sum", "1"]

    p.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X"]
    assert (names.count("barrier"), names.count("submission 1")) == (2, 1)
    assert names.count(HOSTILE.encode(errors="backslashreplace").decode()) == 2


def test_explain_names_the_commands_the_bytes_and_the_hazard(dev):
    x, y, cb = dev.zeros(8, fr.u32), dev.zeros(8, fr.u32), dev.command_buffer()
    cb.fill(x[2:4], 1)
    cb.dispatch(affine, [y, x, 0], 8)
    cb.fill(x[7:], 2)
    cb.dispatch(affine, [x[6:], y[:2], 0], 2)
    found = [(b.hazard, b.earlier, b.later, b.parameter, b.span) for b in cb.explain().barriers]
    assert found == [
        ("read after write", 0, 1, "x", range(8, 16)),
        ("write after read", 1, 2, "destination", range(4)),
        ("write after write", 2, 3, "out", range(4, 8)),
    ]
    text = str(cb.explain())
    assert "#1 affine reads bytes 8 to 16 of x, which #0 fill writes as destination" in text
    assert str(cb.capture().explain()) == text


def test_explain_tells_asked_for_barriers_and_events_apart(dev):
    x, cb = dev.zeros(3, fr.u32), dev.command_buffer("always")
    cb.fill(x[:1], 1)
    cb.fill(x[1:2], 1)
    cb.signal_event(dev.event(), 1)
    cb.fill(x, 1)
    explanation = cb.explain()
    assert explanation.levels == [[0], [1], [2]] and len(explanation.barriers) == cb.barriers() == 1
    assert explanation.barriers[0].hazard is None and "asked for" in str(explanation)


def test_labels_stay_text_in_the_drawing(dev):
    x, cb = dev.zeros((9, 1), fr.u32), dev.command_buffer()
    assert ElementTree.fromstring(cb.explain().svg()) is not None
    for _ in range(150):
        for row in x:
            cb.dispatch(fr.Kernel(bump.program, HOSTILE), [row], 1)
    drawing = ElementTree.fromstring(cb.explain()._repr_svg_())
    assert {e.tag.split("}")[1] for e in drawing.iter()} == {"svg", "rect", "text", "title", "path"}
    text = "".join(drawing.itertext())
    assert '</text><script>"&' in text and "+3" in text and "50 more levels" in text


def test_reprs_say_what_a_thing_is(dev):
    x, n = dev.zeros((2, 3), fr.u32), fr.Param("n")
    shown = {
        f"Device {dev.backend}": dev,
        "Tensor u32[2, 3]": x,
        "Buffer of 24 bytes": x.buffer,
        "Pipeline bump": dev.pipeline(bump),
        "((Param('n') + 1) // 2)": (n + 1) // 2,
        "Tape of 1 commands, 0 barriers, Param('n')": capture(dev, bump, [x], n),
        "CommandBuffer of 0 commands, open": dev.command_buffer(),
        "Submitted done": dev.command_buffer().commit(),
        "at 0": dev.event(),
        "Same(1, 4)": fr.Same(1, 4),
    }
    for text, thing in shown.items():
        assert text in repr(thing)


def test_a_profile_outlives_its_device(backend):
    with fr.Device(backend) as dev, dev.profile() as profile:
        run(dev, slow_sum, [dev.zeros(1, fr.u32), dev.zeros(1, fr.u32), 1], 1)
    del dev
    with fr.Device(backend) as other:  # whose pipeline is likely to take the same memory
        other.pipeline(bump)
        assert [timing.name for timing in profile.timings] == ["slow_sum"]


def test_a_barrier_placed_by_hand_names_the_hazard_that_it_covers(dev):
    (x, y), cb = dev.zeros((2, 1), fr.u32), dev.command_buffer()
    cb.dispatch(bump, [x], 1)
    with cb.binder(barriers="explicit") as b:
        b.set_pipeline(bump)
        for tensor in y, x:
            b.bind_tensor(tensor, 0)
            b.dispatch_1d(1)
    (barrier,) = cb.explain().barriers
    assert (barrier.earlier, barrier.later) == (0, 2)
