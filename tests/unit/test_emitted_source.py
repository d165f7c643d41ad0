"""The tool that refactors rely on sees a change to an emitter, a launch or a hand-written file."""

import pytest

import emitted_source
from ferrule._compile.emit import metal
from ferrule.ops import _rows


@pytest.fixture
def snapshot(monkeypatch):
    for slow in "record_products", "record_convolutions", "record_attention":
        monkeypatch.setattr(emitted_source, slow, lambda dev, cb: None)
    return lambda: emitted_source.snapshot([("metal", "")], programs=1)


def changed(before, after):
    return [diff.split()[1] for diff in emitted_source.differences(before, after)]


def test_a_change_to_an_emitter_is_seen(snapshot, monkeypatch):
    before, emit = snapshot(), metal.emit
    assert changed(before, snapshot()) == []
    monkeypatch.setattr(metal, "emit", lambda kernel: emit(kernel) + " ")
    names = "program0", "op0_binary", "tiles0_scalar"
    assert {f"before/source/metal/{name}" for name in names} <= {*changed(before, snapshot())}


def test_a_change_to_a_launch_is_seen(snapshot, monkeypatch):
    before, softmax = snapshot(), _rows.softmax
    monkeypatch.setattr(emitted_source.ops, "softmax", lambda cb, x, out: softmax(cb, x[0], out[0]))
    assert "before/launches/metal" in changed(before, snapshot())


def test_a_hand_written_file_is_compared_without_comments_and_layout():
    bare = emitted_source.bare
    assert bare("int f() { return 1; }  // one") == bare("/* 1 */ int f() {\n  return 1;\n}")
    assert bare("int f() { return 1; }") != bare("int f() { return 2; }")
