"""The self-test's probes, on a stand-in that is lenient ("kind") and on one that is strict."""

import pytest

import ferrule as fr
from ferrule import _core
from ferrule._selftest import probes

KIND_ANSWERS = {
    "archive": "an archive hit",
    "int4_order": "1 and -2: the low half",
    "odd_blits": "0 of 112 combinations",
    "icbs": "they match direct dispatch",
    "icb_table": "wrote where it was told to",
    "icb_offset": "wrote where it was told to",
    "icb_residency": "wrote where it was told to",
    "tensor_residency": "the tensor was written",
    "queue_wait": "work held for 0.1 s ran",
    "failed_commit": "the queue's signal fired; the next commit worked",
    "watchdog": "was left to finish",
}


@pytest.mark.parametrize("name", probes.QUESTIONS)
def test_kind_answers(sim, name):
    sim.set(lenient=1, signal_after_failure=1)
    assert KIND_ANSWERS[name] in probes.ask(name, 0.1)


@pytest.mark.parametrize(
    ("name", "system", "answer"),
    [
        ("icbs", {"broken_icbs": 1}, "wrong result, so their commands are dispatched directly"),
        ("icb_offset", {}, "cut to 32 bits"),
        ("icb_offset", {"memory_mib": 4096}, "could not be tried: cannot allocate"),
        ("icb_table", {"lenient": 1, "broken_icbs": 1}, "wrote nothing"),
        (
            "int4_order",
            {"macos": 2603},
            "could not be tried: a native INT4 tensor needs macOS 26.4",
        ),
        (
            "watchdog",
            {"fail_commit": 1},
            "code 1 (injected fault); the queue's signal did not fire",
        ),
    ],
)
def test_unkind_answers(sim, name, system, answer):
    sim.set(**system)
    assert answer in probes.ask(name, 0.1)


def test_a_probe_that_aborts_is_reported_and_the_next_one_runs(monkeypatch):
    monkeypatch.setattr(probes, "QUESTIONS", {"odd_blits": "first", "icbs": "second"})
    answers = dict(probes.answers(0.1))
    assert "status -6: Metal rule broken: a blit" in answers["first"]
    assert "they match" in answers["second"]


def test_an_unknown_probe():
    with pytest.raises(fr.UnavailableError, match="no Metal probe called weather"):
        _core._metal_probe("weather", 1)
