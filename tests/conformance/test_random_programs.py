"""Random programs over the whole encoding API give what NumPy gives, one command after another."""

import os
import random

import numpy as np
import pytest

import ferrule as fr

SIZE = 96
PROGRAMS = int(os.environ.get("FERRULE_TEST_PROGRAMS", 25))


@fr.kernel
def mix(out: fr.InOut[fr.u32], x: fr.In[fr.u32], k: fr.u32):
    i = fr.global_id()
    out[i] = out[i] * 5 + x[i] * 3 + k


class Program:
    """A step is (kind, out, source, k or None for a Param); a place is (tensor, start, length)."""

    def __init__(self, dev, seed):
        self.dev, self.rng = dev, random.Random(seed)
        self.model = np.random.default_rng(seed).integers(0, 2**32, (3, SIZE), np.uint32)
        self.tensors = [dev.tensor(row) for row in self.model]
        self.tapes, self.open, self.held = [], [], []
        self.icb, self.icb_steps = dev.indirect_command_buffer(6), [None] * 6
        for index in range(6):
            self.set_command(index)

    def view(self, place):
        return self.tensors[place[0]][place[1] : place[1] + place[2]]

    def apply(self, steps, param=None):
        for kind, *places, k in steps:
            out, source = (self.model[t, start : start + n] for t, start, n in places)
            k = param if k is None else k
            out[:] = {"mix": out * 5 + source * 3 + k, "copy": source.copy(), "fill": k}[kind]

    def step(self, kind):
        rng = self.rng
        n = rng.choice([1, 3, 8, 33])
        out = rng.randrange(3), rng.randrange(SIZE - n + 1), n
        source = rng.randrange(3), rng.randrange(SIZE - n + 1), n
        if kind == "mix" and abs(out[1] - source[1]) < n:
            source = source[0], out[1], n  # threads would race, whichever tensors are rebound here
        return kind, out, source, rng.randrange(2**32)

    def arguments(self, step):
        return [
            self.view(step[1]),
            self.view(step[2]),
            fr.Param("k") if step[3] is None else step[3],
        ]

    def set_command(self, index):
        step = self.icb_steps[index] = self.step("mix")
        inherits = self.rng.random() < 0.15
        self.icb.set(
            index, mix, None if inherits else self.arguments(step), 1, 1 if inherits else step[1][2]
        )
        if inherits:
            self.icb_steps[index] = None

    def scope(self, cb):
        rng, steps = self.rng, []
        with cb.binder(rng.choice([None, "auto", "always", "explicit"])) as b:
            b.set_pipeline(mix)
            for _ in range(rng.randrange(1, 5)):
                _, out, source, k = step = self.step("mix")
                if rng.random() < 0.3:
                    b.adopt_argument_table(self.dev.argument_table(self.arguments(step)))
                else:
                    b.bind_tensor(self.view(out), 0)
                    b.bind_addr(self.view(source).gpu_address, 1)
                    b.bind_u32(k, 2)
                if rng.random() < 0.5:
                    b.dispatch_1d(out[2])
                    steps.append(step)
                else:
                    start = rng.randrange(6)
                    count = rng.randrange(1, 7 - start)
                    if rng.random() < 0.3:
                        b.optimize_icb(self.icb, start, count)
                    b.execute_icb(self.icb, start, count)
                    inherited = "mix", (*out[:2], 1), (*source[:2], 1), k
                    steps += [own or inherited for own in self.icb_steps[start : start + count]]
                if b.needs_explicit_barriers:
                    b.barrier()
        return steps

    def record(self, *, taped):
        rng, steps = self.rng, []
        cb = self.dev.command_buffer(rng.choice(["auto"] * 5 + ["always"]))
        for _ in range(rng.randrange(12)):
            kind = rng.choice(["mix"] * 4 + ["copy", "fill", "scope", "tape", "event"])
            step = self.step(kind)
            if kind == "mix":
                step = (*step[:3], None) if taped and rng.random() < 0.4 else step
                cb.dispatch(mix, self.arguments(step), step[1][2])
            elif kind == "copy":
                cb.copy(self.view(step[2]), self.view(step[1]))
            elif kind == "fill":
                cb.fill(self.view(step[1]), step[3])
            elif kind == "scope":
                steps += self.scope(cb)
            elif kind == "tape" and self.tapes:
                tape, inner = rng.choice(self.tapes)
                cb.execute(tape, **self.params(inner, step[3]))
                steps += [(*s[:3], step[3] if s[3] is None else s[3]) for s in inner]
            elif kind == "event" and not taped:
                event = self.dev.event()
                cb.signal_event(event, 1) if rng.random() < 0.5 else self.held.append(event)
                cb.wait_event(event, 1)
            steps += [step] if kind in ("mix", "copy", "fill") else []
        return cb, steps

    @staticmethod
    def params(steps, k):
        return {"k": k} if any(step[3] is None for step in steps) else {}

    def rebind(self, tape, steps):
        """Permutes the tensors. A tensor that the tape does not bind is refused, and left out."""
        order, moves = self.rng.sample(range(3), 3), []
        for old, new in zip(self.tensors, order, strict=True):
            try:
                tape.rebind(old, old)
                moves.append((old, self.tensors[new]))
            except fr.BindError:
                pass
        tape.rebind(moves)
        steps[:] = [
            (kind, (order[o[0]], *o[1:]), (order[s[0]], *s[1:]), k) for kind, o, s, k in steps
        ]

    def commit_one(self):
        cb, steps = self.open.pop(self.rng.randrange(len(self.open)))
        cb.commit()
        self.apply(steps)

    def act(self):
        rng = self.rng
        action = rng.choice(["record", "record", "commit", "capture", "replay", "set", "write"])
        if action == "record":
            self.open.append(self.record(taped=False))
        elif action == "commit" and self.open:
            self.commit_one()
        elif action == "capture":
            cb, steps = self.record(taped=True)
            self.tapes += [(cb.capture(), steps)] if len(steps) < 60 else []
        elif action == "replay" and self.tapes:
            tape, steps = rng.choice(self.tapes)
            if rng.random() < 0.4:
                self.rebind(tape, steps)
            for k in rng.sample(range(2**32), 2):
                tape.replay(**self.params(steps, k))
                self.apply(steps, k)
        elif action == "set":
            self.set_command(rng.randrange(6))
        elif action == "write" and not self.open:
            step = self.step("fill")
            self.view(step[1]).write(step[3])
            self.apply([step])

    def run(self):
        for _ in range(30):
            self.act()
        while self.open:
            self.commit_one()
        for event in reversed(self.held):
            event.signal(1)
        return np.stack([tensor.numpy() for tensor in self.tensors])


@pytest.mark.parametrize("shuffle", ["", "7"])
def test_results_equal_serial_numpy(backend, monkeypatch, shuffle):
    monkeypatch.setenv("FERRULE_SHUFFLE", shuffle)
    with fr.Device(backend) as dev:
        for seed in range(PROGRAMS):
            program = Program(dev, seed)
            np.testing.assert_array_equal(program.run(), program.model, f"seed {seed}")
