"""Whole models under torch.compile(backend="ferrule"), against inductor and eager PyTorch.

Each backend has a process of its own, with empty caches. A cold time runs from `torch.compile` to
the first result, after the imports and one eager call. A latency is the median of a call and a wait
for its result, and the processes are timed in turn. Peak memory is what one call adds to the model
and its inputs, results included.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time

import _timing

DEFAULT_CASES = {
    "cuda": ["llama-step", "minilm-1x16", "minilm-32x128", "whisper-encoder", "resnet-50"],
    "cpu": ["minilm-1x16", "minilm-8x128", "resnet-18"],
}
# "frozen" is inductor with the weights as constants, which folds batch norms and packs weights.
PEERS = {"cuda": ["inductor"], "cpu": ["inductor", "frozen", "eager"]}


class Runner:
    """One case under one backend, in this process."""

    def __init__(self, name, backend, where):
        import torch

        import _torch_cases

        torch.set_grad_enabled(False)
        self.torch, self.backend, self.where = torch, backend, where
        self.case = _torch_cases.build(name, where)
        self.function = self.case.model
        self.expected = self.call().double()

    def call(self):
        result = self.function(**self.case.inputs)[0]
        if self.where == "cuda":
            self.torch.cuda.synchronize()
        return result

    def cold(self):
        """The seconds to the first result, and its relative error against eager's."""
        self.case.rewind()
        began, model = time.perf_counter(), self.case.model
        if self.backend == "ferrule":
            options = {"fallback": False}
            self.function = self.torch.compile(model, backend="ferrule", options=options)
        elif self.backend != "eager":
            mode = "reduce-overhead" if self.where == "cuda" else None
            self.function = self.torch.compile(model, mode=mode)
        result = self.call()
        seconds = time.perf_counter() - began
        return seconds, float((result.double() - self.expected).norm() / self.expected.norm())

    def latency(self):
        time.sleep(0.02)  # for the other processes' workers to stop spinning
        times, until = [], time.perf_counter() + 0.1
        while time.perf_counter() < until:
            self.case.rewind()
            self.call()
            for _ in range(3):
                began = time.perf_counter()
                self.call()
                times.append(time.perf_counter() - began)
        return statistics.median(times)

    def peak_bytes(self):
        """Eager's and ours. Ours includes all that ferrule's device holds between calls."""
        import ferrule.torch

        held = ferrule.torch.device_for(self.torch.device(self.where)).stats().bytes_in_use
        ours, self.function = held + self._torchs_peak(), self.case.model
        return self._torchs_peak(), ours

    def _torchs_peak(self):
        self.case.rewind()
        if self.where == "cuda":
            self.torch.cuda.reset_peak_memory_stats()
            before = self.torch.cuda.memory_allocated()
            self.call()
            return self.torch.cuda.max_memory_allocated() - before
        with self.torch.profiler.profile(profile_memory=True) as profile:
            self.call()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))


def serve(pipe, name, backend, where):
    with tempfile.TemporaryDirectory() as folder:
        for variable in (
            "TORCHINDUCTOR_CACHE_DIR",
            "TRITON_CACHE_DIR",
            "FERRULE_CACHE_DIR",
            "TMPDIR",
        ):
            os.environ[variable] = folder
        tempfile.tempdir = folder
        os.environ["TORCHINDUCTOR_FREEZING"] = str(int(backend == "frozen"))
        runner = Runner(name, backend, where)
        pipe.send(None)
        while method := pipe.recv():
            pipe.send(getattr(runner, method)())


class Remote:
    def __init__(self, *settings):
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        context.Process(target=serve, args=(far_end, *settings)).start()
        far_end.close()

    def ask(self, method):
        self.pipe.send(method)
        return self.pipe.recv()

    def latency(self):
        return self.ask("latency")


def report(name, remotes, colds, rounds):
    ours, *peers = remotes
    timers = {peer: remotes[peer].latency for peer in peers}
    outcome = _timing.in_turn(remotes[ours].latency, timers, rounds)
    theirs = ", ".join(f"{peer} {1e6 * seconds:.0f}" for peer, seconds in outcome.forms.items())
    print(f"{name}\n  call, µs: {1e6 * outcome.ours:.0f}; {theirs}; ratio {outcome.ratio:.2f}")
    (seconds, error), (peer_seconds, peer_error) = colds[ours], colds["inductor"]
    print(
        f"  cold, s: {seconds:.1f}; inductor {peer_seconds:.1f}; ratio {peer_seconds / seconds:.2f}"
    )
    print(f"  error against eager: {error:.1e}; inductor {peer_error:.1e}")
    eager_bytes, our_bytes = remotes[ours].ask("peak_bytes")
    print(f"  peak, MB: {our_bytes / 1e6:.2f}; eager {eager_bytes / 1e6:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names from _torch_cases.py")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--together", action="store_true", help="compile all side by side")
    arguments = parser.parse_args()
    import torch

    where = "cuda" if torch.cuda.is_available() else "cpu"
    cases = {
        name: {backend: Remote(name, backend, where) for backend in ["ferrule", *PEERS[where]]}
        for name in arguments.cases or DEFAULT_CASES[where]
    }
    everyone = [remote for remotes in cases.values() for remote in remotes.values()]
    try:
        for remote in everyone:
            remote.pipe.recv()
        for remote in everyone:
            remote.pipe.send("cold")
            if not arguments.together:
                remote.pipe.poll(None)
        colds = {remote: remote.pipe.recv() for remote in everyone}
        for name, remotes in cases.items():
            own = {backend: colds[remote] for backend, remote in remotes.items()}
            report(name, remotes, own, arguments.rounds)
    finally:
        for remote in everyone:
            with contextlib.suppress(ConnectionError):
                remote.pipe.send(None)
    _timing.finish()


if __name__ == "__main__":
    main()
