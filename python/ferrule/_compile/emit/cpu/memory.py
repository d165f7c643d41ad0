"""A gang's loads, stores, atomics and prefetches, as calls to kernels/cpu/memory.h."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.functions import Function, Unit
from ferrule._compile.emit.cpu.lanes import Lanes
from ferrule._compile.emit.cpu.plan import Plan
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import unsigned

_CACHE_LINE = 64
_PartAccess = Callable[[str, int], str]


class _Pattern(Enum):
    """Which elements the lanes of a gang access."""

    SAME = auto()  # every lane has the same element
    CONSECUTIVE = auto()  # each lane's element follows that of the lane before
    IN_ROWS = auto()  # as CONSECUTIVE, except where a row of a strided view ends
    SCATTERED = auto()  # each lane has an element of its own, anywhere
    RUNS = auto()  # each lane has several consecutive elements, starting anywhere


def _is_in_rows(plan: Plan, place: d.Place) -> bool:
    return place.in_rows is not None and plan.values.is_contiguous(place.in_rows.number)


def forget_rows(plan: Plan, code: Function) -> None:
    """Starts each `names.row` as an empty row, which no gang is in."""
    places = (s.place for s in d.walk(plan.kernel.body) if isinstance(s, d.Read | d.Write))
    for row in dict.fromkeys(names.row(place) for place in places if _is_in_rows(plan, place)):
        code.assign(code.ref(row), "(FrRow){0}")


class Memory:
    """In the masked copy, an access touches only the active lanes that passed its checks."""

    def __init__(self, plan: Plan, unit: Unit, code: Function, *, masked: bool) -> None:
        self._plan, self._values, self._unit, self._code = plan, plan.values, unit, code
        self._lanes, self._masked = Lanes(plan, code), masked

    def _pattern(self, place: d.Place, count: int) -> _Pattern:
        """`count` is the number of elements for each lane."""
        uniform = self._values.is_uniform(place.index)
        if place.array.space is d.Space.LOCAL:  # laid out as [element][lane]
            return _Pattern.CONSECUTIVE if uniform else _Pattern.SCATTERED
        if uniform:
            return _Pattern.SAME
        if self._values.is_contiguous(place.index):
            return _Pattern.CONSECUTIVE
        if _is_in_rows(self._plan, place):
            return _Pattern.IN_ROWS
        return _Pattern.RUNS if count > 1 else _Pattern.SCATTERED

    # Loads

    def read(self, step: d.Read) -> None:
        place, pattern = step.place, self._pattern(step.place, len(step.results))
        if pattern is _Pattern.RUNS:
            for part in self._plan.parts:
                self._read_runs(step, part)
            return
        if pattern is _Pattern.IN_ROWS:
            self._read_in_rows(step)
            return
        for j, result in enumerate(step.results):
            if not self._values.is_varying(result):
                self._code.assign(self._lanes.operand(result), self._load_scalar(place, j))
                continue
            load = self._load_halves if result in self._values.converted_on_load else self._load
            for part in self._plan.parts:
                self._code.assign(self._lanes.part(result, part), load(place, j, part))

    def _load_scalar(self, place: d.Place, j: int) -> str:
        if self._masked:
            return f"{self._mask(place)} ? {self._element(place, j)} : 0"
        return self._element(place, j)

    def _load(self, place: d.Place, j: int, part: int) -> str:
        kind = self._unit.instantiate("FR_MEMORY", place.array.storage)
        if self._pattern(place, 1) is not _Pattern.CONSECUTIVE:
            elements = self._base_and_indices(place, j, part)
            return f"fr_gather_{kind}({elements}, {self._part_mask(place, part)})"
        return self._load_from(self._address(place, j, part), place, part)

    def _load_from(self, address: str, place: d.Place, part: int) -> str:
        """Loads one part's consecutive elements."""
        kind = self._unit.instantiate("FR_MEMORY", place.array.storage)
        if self._masked:
            return f"fr_load_some_{kind}({address}, {self._part_mask(place, part)})"
        return f"fr_load_{kind}({address})"

    def _load_halves(self, place: d.Place, j: int, part: int) -> str:
        """Loads f16 elements, and gives the bits of their f32 values."""
        self._unit.instantiate("FR_MEMORY", place.array.storage)
        if not self._masked and self._pattern(place, 1) is _Pattern.CONSECUTIVE:
            return f"(vu32)fr_from_halves(*(const unaligned_u16*)({self._address(place, j, part)}))"
        return f"(vu32)fr_vhalf_to_float({self._load(place, j, part)})"

    def _read_in_rows(self, step: d.Read) -> None:
        place, (result,) = step.place, step.results

        def in_one_row(address: str, part: int) -> str:
            return f"{self._lanes.part(result, part)} = {self._load_from(address, place, part)}"

        def across_rows(view: str, part: int) -> str:
            load = f"fr_load_rows_{place.array.storage}({view}, {self._part_mask(place, part)})"
            return f"{self._lanes.part(result, part)} = {load}"

        self._access_in_rows(place, in_one_row, across_rows)

    def _read_runs(self, step: d.Read, part: int) -> None:
        place, n = step.place, len(step.results)
        kind = self._unit.instantiate("FR_MEMORY", place.array.storage)

        def into_results(call: str) -> str:
            targets = (self._lanes.part(result, part) for result in step.results)
            copies = " ".join(f"{target} = run[{j}];" for j, target in enumerate(targets))
            return f"{{ v{step.results[0].dtype} run[{n}]; {call}; {copies} }}"

        if test := self._if_runs_adjoin(place, n, part):
            load = f"fr_load_runs_{kind}(run, {self._first_run(place, part)}, {n})"
            self._code.line(f"{test} {into_results(load)} else")
        runs = f"{self._array(place)}, {self._lanes.part(place.index, part)}"
        pick = f"fr_pick_runs_{kind}(run, {runs}, {self._part_mask(place, part)}, {n})"
        self._code.line(into_results(pick))

    # Stores

    def write(self, step: d.Write) -> None:
        place, pattern = step.place, self._pattern(step.place, len(step.values))
        if pattern is _Pattern.SAME:
            self._write_scalars(step)
            return
        if pattern is _Pattern.IN_ROWS:
            self._write_in_rows(step)
            return
        for part in self._plan.parts:
            if pattern is _Pattern.RUNS:
                self._write_runs(step, part)
            else:
                for j, value in enumerate(step.values):
                    self._code.line(f"{self._store(place, j, part, value)};")

    def _write_scalars(self, step: d.Write) -> None:
        """The lanes race for the same elements. The first lane that takes part wins."""
        place = step.place
        winner = f"fr_first_lane({self._mask(place)})" if self._masked else "0"
        with self._code.braces(f"if ({self._mask(place)})" if self._masked else ""):
            for j, value in enumerate(step.values):
                self._code.assign(self._element(place, j), self._lanes.lane(value, winner))

    def _store(self, place: d.Place, j: int, part: int, value: d.Operand) -> str:
        kind = self._unit.instantiate("FR_MEMORY", place.array.storage)
        if self._pattern(place, 1) is not _Pattern.CONSECUTIVE:
            args = f"{self._base_and_indices(place, j, part)}, {self._lanes.part(value, part)}"
            return f"fr_scatter_{kind}({args}, {self._part_mask(place, part)})"
        return self._store_to(self._address(place, j, part), place, part, value)

    def _store_to(self, address: str, place: d.Place, part: int, value: d.Operand) -> str:
        """Stores one part's consecutive elements."""
        kind = self._unit.instantiate("FR_MEMORY", place.array.storage)
        args = f"{address}, {self._lanes.part(value, part)}"
        if self._masked:
            return f"fr_store_some_{kind}({args}, {self._part_mask(place, part)})"
        return f"fr_store_{kind}({args})"

    def _write_in_rows(self, step: d.Write) -> None:
        place, (value,) = step.place, step.values

        def across_rows(view: str, part: int) -> str:
            args = f"{view}, {self._lanes.part(value, part)}, {self._part_mask(place, part)}"
            return f"fr_store_rows_{place.array.storage}({args})"

        self._access_in_rows(
            place, lambda at, part: self._store_to(at, place, part, value), across_rows
        )

    def _write_runs(self, step: d.Write, part: int) -> None:
        place, n = step.place, len(step.values)
        kind = self._unit.instantiate("FR_MEMORY", place.array.storage)

        def vectors() -> str:
            values = ", ".join(self._lanes.part(value, part) for value in step.values)
            return f"(const v{step.values[0].dtype}[]){{{values}}}"

        if test := self._if_runs_adjoin(place, n, part):
            store = f"fr_store_runs_{kind}({self._first_run(place, part)}, {vectors()}, {n})"
            self._code.line(f"{test} {store}; else")
        args = f"{self._array(place)}, {self._lanes.part(place.index, part)}, {vectors()}"
        self._code.line(f"fr_place_runs_{kind}({args}, {self._part_mask(place, part)}, {n});")

    # Atomics and prefetches

    def atomic(self, step: d.Atomic) -> None:
        place, kind = step.place, step.result.dtype.name
        self._unit.macros[f"FR_ATOMIC_{step.op.name}({kind})"] = None

        def call(part: int) -> str:
            args = (
                self._base_and_indices(place, 0, part),
                self._part_mask(place, part),
                "true" if place.array.space is d.Space.GLOBAL else "false",
                self._lanes.part(step.operands[0], part),
                self._lanes.part(step.operands[-1], part),  # only CAS has a second operand
            )
            return f"fr_atomic_{step.op.name.lower()}_{kind}({', '.join(args)})"

        self._lanes.define(step.result, call)

    def prefetch(self, step: d.Prefetch) -> None:
        """A prefetch cannot fault, so it needs no bounds check and no mask."""
        index, array = step.place.index, self._array(step.place)
        if self._values.is_varying(index):
            address = f"{array} + {self._lanes.lane(index, 'l')}"
            self._code.line(f"for (int l = 0; l < FR_GANG; ++l) __builtin_prefetch({address});")
            return
        elements = self._plan.gang if self._values.is_contiguous(index) else 1
        for lane in range(0, elements, _CACHE_LINE // step.place.array.storage.itemsize):
            self._code.line(f"__builtin_prefetch({array} + {self._lanes.operand(index)} + {lane});")

    # Addresses. Each is that of element `j` after the place's index.

    def _array(self, place: d.Place) -> str:
        return self._code.ref(names.pointer(place.array))

    def _offset(self, place: d.Place) -> str:
        """Lane 0's index.

        Where every lane passed its check the index is not negative, so it can be zero-extended,
        which is free. In the masked copy lane 0 may be inactive, and its index negative.
        """
        index = self._lanes.operand(place.index)
        return index if self._masked else self._lanes.cast(unsigned(place.index.dtype), index)

    def _element(self, place: d.Place, j: int) -> str:
        """The element of a `SAME` access."""
        return f"{self._array(place)}[{self._offset(place)} + {j}ul]"

    def _address(self, place: d.Place, j: int, part: int) -> str:
        """Where one part of a `CONSECUTIVE` access starts."""
        array, offset, lane = self._array(place), self._offset(place), part * self._plan.width
        if place.array.space is d.Space.LOCAL:
            return f"{array} + ((i64){offset} + {j}) * FR_GANG + {lane}"
        return f"{array} + {offset} + {j + lane}"

    def _base_and_indices(self, place: d.Place, j: int, part: int) -> str:
        """A pointer and a vector of indices, as two arguments. This suits every pattern."""
        array, index = self._array(place), self._lanes.part(place.index, part)
        if place.array.space is d.Space.LOCAL:
            base = j * self._plan.gang + part * self._plan.width
            return f"{array} + {base}, {index} * FR_GANG + FR_IOTA"
        return f"{array} + {j}, {index}"

    def _access_in_rows(
        self, place: d.Place, in_one_row: _PartAccess, across_rows: _PartAccess
    ) -> None:
        """Prints both ways to make an `IN_ROWS` access, under the test that chooses one.

        `in_one_row` gets a part's address, and `across_rows` the view's arguments for FR_ROWS.
        """
        assert place.in_rows
        self._unit.instantiate("FR_MEMORY", place.array.storage)
        self._unit.instantiate("FR_ROWS", place.array.storage)
        code, array, width = self._code, self._array(place), self._plan.width
        row, number = code.ref(names.row(place)), self._lanes.operand(place.in_rows.number)
        element = f"fr_block + {place.in_rows.word}, {place.in_rows.axes}, {number}"
        with code.braces(f"if (fr_gang_in_row(&{row}, {element}))"):
            for part in self._plan.parts:
                address = f"{array} + {row}.shift + {number} + {part * width}"
                code.line(f"{in_one_row(address, part)};")
        with code.braces("else"):
            for part in self._plan.parts:
                code.line(f"{across_rows(f'{array}, {element} + {part * width}', part)};")

    def _first_run(self, place: d.Place, part: int) -> str:
        return f"{self._array(place)} + {self._lanes.part(place.index, part)}[0]"

    def _if_runs_adjoin(self, place: d.Place, n: int, part: int) -> str | None:
        """An `if` that tests whether the lanes' runs of `n` elements form one block of memory.

        None if FR_RUNS cannot move such a block, because it transposes whole 32-bit words.
        """
        storage = place.array.storage
        if not storage.itemsize <= 4 <= n * storage.itemsize:
            return None
        self._unit.instantiate("FR_RUNS", storage)
        index = self._lanes.part(place.index, part)
        return f"if (FR_LIKELY(fr_steps_by({index}, {self._part_mask(place, part)}, {n})))"

    # Masks

    def _mask(self, place: d.Place) -> str:
        """The lanes that take part in an access of the masked copy."""
        masks = names.ACTIVE, *map(names.ok, place.checks)
        return f"({' & '.join(map(self._code.ref, masks))})"

    def _part_mask(self, place: d.Place, part: int) -> str:
        return f"FR_PART({self._mask(place)}, {part})" if self._masked else "FR_FULL"
