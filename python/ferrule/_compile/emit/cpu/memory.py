"""A gang's loads, stores and atomics.

`lanes` is the C expression for the lanes that take part, or None where all of them do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from ferrule._compile.emit.cpu.lanes import LanePrinter
from ferrule._compile.emit.printer import array_name
from ferrule._dtypes import DType, u16
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import carrier, unsigned

_CACHE_LINE = 64


def _of_part(lanes: str | None, part: int) -> str:
    return f"FR_PART({lanes}, {part})" if lanes else "FR_FULL"


class MemoryPrinter(LanePrinter):
    def __init__(self, kernel: d.KernelDescriptor, width: int, gang: int) -> None:
        super().__init__(kernel, width, gang)
        self.instances: dict[str, None] = {}  # the macros of memory.h that the kernel needs

        # f16 that is only ever converted is converted as it is loaded, without being widened first.
        steps = list(d.walk(kernel.body))
        uses = Counter(x for step in steps for x in d.inputs_of(step))
        halves = {
            s.operands[0] for s in steps if isinstance(s, d.Compute) and s.op == "half_to_float"
        }
        self._converted = {
            step.results[0]
            for step in steps
            if isinstance(step, d.Read) and step.place.array.storage is u16
            if len(step.results) == 1 and self.counts(step.place.index)
            if step.results[0] in halves and uses[step.results[0]] == 1
        }

    def compute(self, step: d.Compute) -> None:
        if step.op == "half_to_float" and (source := step.operands[0]) in self._converted:
            self.define(step.result, lambda part: f"(vf32){self.part(source, part)}")
        else:
            super().compute(step)

    def _need(self, macro: str, storage: DType) -> str:
        self.instances[f"{macro}({storage}, {carrier(storage)}, {8 * storage.itemsize})"] = None
        return storage.name

    def _offset(self, place: d.Place, lanes: str | None) -> str:
        # A valid index is not negative, and zero-extending is free. An inactive lane 0 may be.
        index = self.operand(place.index)
        return index if lanes else self.cast(unsigned(place.index.dtype), index)

    def _run(self, place: d.Place, lanes: str | None, j: int) -> Callable[[int], str] | None:
        """Each part's address, if the lanes' elements are consecutive."""
        name, offset = array_name(place.array), self._offset(place, lanes)
        if place.array.space is d.Space.LOCAL:  # laid out as [element][lane]
            if self.is_uniform(place.index):
                row = f"{name} + ((i64){offset} + {j}) * FR_GANG"
                return lambda part: f"{row} + {part * self.width}"
        elif self.counts(place.index):
            return lambda part: f"{name} + {offset} + {j + part * self.width}"
        return None

    def _scattered(self, place: d.Place, part: int, j: int = 0) -> str:
        """A base address and a vector of indices."""
        name, index = array_name(place.array), self.part(place.index, part)
        if place.array.space is d.Space.LOCAL:
            return f"{name} + {j * self.gang + part * self.width}, {index} * FR_GANG + FR_IOTA"
        return f"{name} + {j}, {index}"

    def _is_one_element(self, place: d.Place) -> bool:
        return place.array.space is not d.Space.LOCAL and self.is_uniform(place.index)

    def _moves_runs(self, place: d.Place, n: int) -> bool:
        return n > 1 and place.array.space is not d.Space.LOCAL and self.varies(place.index)

    def _if_runs_adjoin(self, place: d.Place, n: int, part: int, lanes: str | None) -> str | None:
        """The test for moving one block of memory, where a run is whole 32-bit words."""
        storage, index = place.array.storage, self.part(place.index, part)
        if not storage.itemsize <= 4 <= n * storage.itemsize:
            return None
        self._need("FR_RUNS", storage)
        return f"if (FR_LIKELY(fr_steps_by({index}, {_of_part(lanes, part)}, {n})))"

    def read(self, step: d.Read, lanes: str | None) -> None:
        place = step.place
        if self._moves_runs(place, len(step.results)):
            self._read_runs(step, lanes)
            return
        for j, result in enumerate(step.results):
            if not self.varies(result):
                element = f"{array_name(place.array)}[{self._offset(place, lanes)} + {j}ul]"
                self.define(result, f"{lanes} ? {element} : 0" if lanes else element)
            else:
                self._read_vector(result, place, j, lanes)

    def _read_vector(self, result: d.Value, place: d.Place, j: int, lanes: str | None) -> None:
        kind, run = self._need("FR_MEMORY", place.array.storage), self._run(place, lanes, j)

        def load(part: int) -> str:
            if not run:
                return (
                    f"fr_gather_{kind}({self._scattered(place, part, j)}, {_of_part(lanes, part)})"
                )
            if lanes:
                return f"fr_load_some_{kind}({run(part)}, {_of_part(lanes, part)})"
            return f"fr_load_{kind}({run(part)})"

        def converted(part: int) -> str:
            if run and not lanes:
                return f"(vu32)fr_from_halves(*(const unaligned_u16*)({run(part)}))"
            return f"(vu32)fr_vhalf_to_float({load(part)})"

        self.define(result, converted if result in self._converted else load)

    def _read_runs(self, step: d.Read, lanes: str | None) -> None:
        place, n, vector = step.place, len(step.results), f"v{step.results[0].dtype}"
        name, kind = array_name(place.array), self._need("FR_MEMORY", place.array.storage)
        for part in self.parts:
            index, targets = (
                self.part(place.index, part),
                [self.part(r, part) for r in step.results],
            )
            self.variables.update(dict.fromkeys(targets, vector))
            take = " ".join(f"{target} = run[{j}];" for j, target in enumerate(targets))
            if adjoin := self._if_runs_adjoin(place, n, part, lanes):
                load = f"fr_load_runs_{kind}(run, {name} + {index}[0], {n});"
                self.line(f"{adjoin} {{ {vector} run[{n}]; {load} {take} }} else")
            pick = f"fr_pick_runs_{kind}(run, {name}, {index}, {_of_part(lanes, part)}, {n});"
            self.line(f"{{ {vector} run[{n}]; {pick} {take} }}")

    def write(self, step: d.Write, lanes: str | None) -> None:
        place = step.place
        if self._is_one_element(place):  # of the threads that race, the first wins
            with self.braces(f"if ({lanes})" if lanes else ""):
                for j, stored in enumerate(step.values):
                    winner = self.lane(stored, f"fr_first_lane({lanes})" if lanes else "0")
                    element = f"{array_name(place.array)}[{self._offset(place, lanes)} + {j}ul]"
                    self.line(f"{element} = {winner};")
            return
        kind = self._need("FR_MEMORY", place.array.storage)
        for part in self.parts:
            values, some = [self.part(x, part) for x in step.values], _of_part(lanes, part)
            if self._moves_runs(place, n := len(values)):
                name, index = array_name(place.array), self.part(place.index, part)
                run = f"(const v{step.values[0].dtype}[]){{{', '.join(values)}}}"
                if adjoin := self._if_runs_adjoin(place, n, part, lanes):
                    self.line(
                        f"{adjoin} fr_store_runs_{kind}({name} + {index}[0], {run}, {n}); else"
                    )
                self.line(f"fr_place_runs_{kind}({name}, {index}, {run}, {some}, {n});")
                continue
            for j, value in enumerate(values):
                if not (address := self._run(place, lanes, j)):
                    self.line(
                        f"fr_scatter_{kind}({self._scattered(place, part, j)}, {value}, {some});"
                    )
                elif lanes:
                    self.line(f"fr_store_some_{kind}({address(part)}, {value}, {some});")
                else:
                    self.line(f"fr_store_{kind}({address(part)}, {value});")

    def update(self, step: d.Atomic, lanes: str | None) -> None:
        place, kind = step.place, step.result.dtype.name
        self.instances[f"FR_ATOMIC_{step.op.name}({kind})"] = None
        is_global = "true" if place.array.space is d.Space.GLOBAL else "false"
        self.define(
            step.result,
            lambda part: (
                f"fr_atomic_{step.op.name.lower()}_{kind}({self._scattered(place, part)}, "
                f"{_of_part(lanes, part)}, {is_global}, "
                f"{self.part(step.operands[0], part)}, {self.part(step.operands[-1], part)})"
            ),
        )

    def prefetch(self, step: d.Prefetch) -> None:
        """A prefetch cannot fault, so it needs no bounds."""
        index, name = step.place.index, array_name(step.place.array)
        if self.varies(index):
            loop = "for (int l = 0; l < FR_GANG; ++l)"
            self.line(f"{loop} __builtin_prefetch({name} + {self.lane(index, 'l')});")
            return
        elements = self.gang if self.counts(index) else 1
        for lane in range(0, elements, _CACHE_LINE // step.place.array.storage.itemsize):
            self.line(f"__builtin_prefetch({name} + {self.operand(index)} + {lane});")
