"""A rebound tape does what its commands do when they are run one by one on the new tensors."""

import os
import random
from dataclasses import dataclass

import numpy as np
import pytest

import ferrule as fr
from common import affine, u32, values

BLOCK, BLOCKS = 4, 12  # a rebind moves whole blocks, to any element
PROGRAMS = int(os.environ.get("FERRULE_TEST_PROGRAMS", 25))


@fr.kernel
def mix(out: fr.InOut[fr.u32], x: fr.In[fr.u32], k: fr.u32):
    """One thread does it all, so that views which overlap make no race."""
    total = k
    for i in range(len(x)):
        total = total * 3 + x[i]
    for i in range(len(out)):
        out[i] = out[i] * 5 + total


@fr.kernel
def set_one(out: fr.Out[fr.u32], index: fr.i32):
    out[index] = 1


@dataclass
class Step:
    kind: str
    out: range
    source: range
    k: int | None  # None is Param("k")
    optional: bool = False  # its grid is Param("go"), which is 0 or 1


class Program:
    def __init__(self, dev, seed):
        self.dev, self.rng = dev, random.Random(seed)
        start = np.random.default_rng(seed).integers(0, 2**32, BLOCK * BLOCKS, np.uint32)
        self.memory, self.reference = dev.tensor(start), dev.tensor(start)
        self.rebinds = 0

    def view(self, place, memory=None):
        return (self.memory if memory is None else memory)[place.start : place.stop]

    def step(self, kind="mix", *, params=False):
        rng, n = self.rng, self.rng.randint(1, BLOCK)
        starts = (
            BLOCK * block + rng.randint(0, BLOCK - n) for block in rng.sample(range(BLOCKS), 2)
        )
        out, source = (range(start, start + n) for start in starts)
        k = None if params and rng.random() < 0.3 else rng.randrange(2**32)
        return Step(kind, out, out if kind == "fill" else source, k, params and rng.random() < 0.2)

    def arguments(self, step):
        k = fr.Param("k") if step.k is None else step.k
        return [self.view(step.out), self.view(step.source), k]

    @staticmethod
    def grid(step):
        return fr.Param("go") if step.optional else 1

    def icb_range(self, b):
        rng, count, params = self.rng, self.rng.randint(1, 6), self.rng.random() < 0.3
        icb, inherited, steps = self.dev.indirect_command_buffer(count + 1), self.step(), []
        b.adopt_argument_table(self.dev.argument_table(self.arguments(inherited)))
        for index in range(1, count + 1):
            step = inherited if rng.random() < 0.1 else self.step(params=params)
            args = None if step is inherited else self.arguments(step)
            icb.set(index, mix, args, self.grid(step), 1)
            steps.append(Step(**vars(step)))
        b.execute_icb(icb, 1, count)
        return steps

    def scope(self, cb):
        steps = []
        with cb.binder(self.rng.choice(["auto", "always", "explicit", "explicit"])) as b:
            b.set_pipeline(mix)
            for _ in range(self.rng.randint(1, 3)):
                if self.rng.random() < 0.7:
                    steps += self.icb_range(b)
                    continue
                steps.append(step := self.step(params=True))
                b.adopt_argument_table(self.dev.argument_table(self.arguments(step)))
                b.dispatch(self.grid(step), 1)
                if b.needs_explicit_barriers:
                    b.barrier()
        return steps

    def tape(self, depth):
        rng, steps = self.rng, []
        cb = self.dev.command_buffer(rng.choice(["auto"] * 5 + ["always"]))
        for _ in range(rng.randint(1, 4)):
            kind = rng.choice(["mix", "copy", "fill", "scope", "scope", "tape" if depth else "mix"])
            if kind == "scope":
                steps += self.scope(cb)
            elif kind == "tape":
                inner, inner_steps = self.tape(depth - 1)
                self.rebind(inner, inner_steps)
                params = self.params(inner_steps)
                cb.execute(inner, **params)
                steps += self.given(inner_steps, params)
            else:
                steps.append(step := self.step(kind, params=kind == "mix"))
                self.record(cb, step, self.memory)
        return cb.capture(), steps

    def record(self, cb, step, memory):
        out, source = self.view(step.out, memory), self.view(step.source, memory)
        if step.kind == "mix":
            cb.dispatch(mix, [out, source, self.arguments(step)[2]], self.grid(step))
        else:
            cb.copy(source, out) if step.kind == "copy" else cb.fill(out, step.k)

    def params(self, steps):
        k = {"k": self.rng.randrange(2**32)} if any(s.k is None for s in steps) else {}
        return k | ({"go": self.rng.randrange(2)} if any(s.optional for s in steps) else {})

    def given(self, steps, params):
        """The steps that run with these values. A Param of one that does not is still named."""
        return [
            Step(s.kind, s.out, s.source, params["k"] if s.k is None else s.k)
            for s in steps
            if not s.optional or params["go"]
        ]

    def rebind(self, tape, steps):
        """Often enough in a row that the tape comes to index its ranges."""
        for _ in range(self.rng.choice([1, 2, 14])):
            self.move_blocks(tape, steps)

    def move_blocks(self, tape, steps):
        rng, moves = self.rng, {}
        for block in rng.sample(range(BLOCKS), rng.randint(1, 3)):
            old = range(BLOCK * block, BLOCK * (block + 1))
            to = rng.choice([BLOCK * rng.randrange(BLOCKS), rng.randint(0, BLOCK * (BLOCKS - 1))])
            new = range(to, to + BLOCK)
            met = [p for s in steps for p in (s.out, s.source) if set(p) & set(old)]
            if met and all(set(place) <= set(old) for place in met):
                moves[old] = new
            else:
                with pytest.raises(fr.BindError, match="straddles" if met else "binds nothing"):
                    tape.rebind(self.view(old), self.view(new))
        tape.rebind([(self.view(old), self.view(new)) for old, new in moves.items()])
        self.rebinds += len(moves)

        def moved(place):
            shift = sum(new.start - old.start for old, new in moves.items() if place.start in old)
            return range(place.start + shift, place.stop + shift)

        for step in steps:
            step.out, step.source = moved(step.out), moved(step.source)
        if idle := [s for s in steps if s.kind == "copy" and s.out == s.source]:
            len(tape)  # from its next use on, a tape has no copy of bytes to themselves
            steps[:] = [step for step in steps if step not in idle]

    def run(self, tape, params):
        way = self.rng.choice(["replay", "unordered read", "events"])
        if way == "events":
            event, cb = self.dev.event(), self.dev.command_buffer()
            cb.wait_event(event, 1)
            cb.execute(tape, **params)
            cb.signal_event(event, 2)
            cb.commit()
            event.signal(1)
            assert event.wait(2, timeout=60)
            return self.memory.numpy(ordered=False)
        work = tape.replay(**params)
        if way == "replay":  # each read waits only if the tape writes its block
            return np.concatenate([block.numpy() for block in self.memory.reshape(BLOCKS, BLOCK)])
        work.wait()
        return self.memory.numpy(ordered=False)

    def check(self, label):
        tape, steps = self.tape(depth=2)
        for _ in range(2):
            self.rebind(tape, steps)
            params = self.params(steps)
            got = self.run(tape, params)
            for step in self.given(steps, params):
                with self.dev.command_buffer() as cb:
                    self.record(cb, step, self.reference)
            np.testing.assert_array_equal(got, self.reference.numpy(), label)


@pytest.mark.parametrize("shuffle", ["", "11"])
def test_a_rebound_tape_equals_its_commands_run_one_by_one(backend, monkeypatch, shuffle):
    monkeypatch.setenv("FERRULE_SHUFFLE", shuffle)
    with fr.Device(backend) as dev:
        programs = [Program(dev, 2 * seed + bool(shuffle)) for seed in range(2 * PROGRAMS)]
        for number, program in enumerate(programs):
            program.check(f"program {number}")
    assert sum(program.rebinds for program in programs) > 5 * len(programs)


@pytest.mark.parametrize("mode", ["auto", "always", "explicit"])
def test_a_rebind_can_chain_the_commands_of_an_icb(dev, mode):
    first, second, loose, last = (u32(dev, [1]) for _ in range(4))
    icb, cb = dev.indirect_command_buffer(3), dev.command_buffer()
    for index, (out, x) in enumerate([(first, first), (second, first), (last, loose)]):
        icb.set(index, affine, [out, x, 0], 1, 1)
    with cb.binder(mode) as b:
        b.execute_icb(icb, 0, 3)
    tape = cb.capture()
    assert tape.barriers() == (2 if mode == "always" else 1)
    tape.rebind(loose, second)
    tape.replay()
    assert (values(last), tape.barriers()) == ([27], 2)


def test_an_explicit_scope_gets_barriers_only_for_the_overlaps_that_a_rebind_makes(dev):
    a, b, c, d, elsewhere = (u32(dev, [5] * 4) for _ in range(5))
    cb = dev.command_buffer()
    with cb.binder("explicit") as scope:
        scope.set_pipeline(mix)
        for out, x in (b, a), (d[:1], c[2:]):
            scope.adopt_argument_table(dev.argument_table([out, x, 1]))
            scope.dispatch(1, 1)
        scope.set_pipeline(set_one)
        for index in 0, 1:  # they share a tensor, and rightly have no barrier
            scope.adopt_argument_table(dev.argument_table([d[2:], index]))
            scope.dispatch(1, 1)
    tape = cb.capture()
    tape.rebind(d, elsewhere)
    assert tape.barriers() == 0
    tape.rebind(c, b)
    assert tape.barriers() == 1
    tape.replay()
    first = 5 * 5 + (((1 * 3 + 5) * 3 + 5) * 3 + 5) * 3 + 5
    assert values(elsewhere) == [5 * 5 + (1 * 3 + first) * 3 + first, 5, 1, 1]
