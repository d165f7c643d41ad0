"""Random expressions that mean the same to CPython and to a kernel.

A "kind" is the type that the front end should infer for a value. Values of each kind stay in the
range below, where that type's arithmetic is exact. Many expressions would overflow a narrower type,
so a wrongly inferred type shows in the result.

    bool
    i32   up to 100,000 in size, so that a square needs 64 bits
    u32   any
    i64   up to 2**41 in size
    u64   any
    f32   a multiple of 1/4, up to 1,024 in size
"""

import re

KINDS = ("bool", "i32", "u32", "i64", "u64", "f32")
# What a variable or a result of each kind can take without a cast.
NARROWER = {"i64": ("i32", "i32", "u32"), "u64": ("u32",)}

# The globals that the expressions use.
GLOBALS = """\
ON, OFF, NOTHING = True, False, None
TABLE, SHIFTS, WEIGHTS = (3, -1, 40000), (5, 33, 40), (0.5, -2, 1.25)
HALF, WIDE, MASK = 5 / 2, fr.i64(70000), fr.u32(0xF0F0F0F0)
Level = enum.IntEnum("Level", "LOW HIGH")
"""

_LITERALS = {
    "bool": ("True", "False", "ON", "OFF", "(NOTHING is None)"),
    "i32": ("0", "1", "-3", "7", "40", "99999", "Level.HIGH", "TABLE[2]"),
    "u32": ("fr.u32(5)", "MASK"),
    "i64": ("fr.i64(-9)", "WIDE"),
    "u64": ("fr.u64(2**64 - 3)", "fr.u64(77777)"),
    "f32": ("0.25", "-7.5", "HALF", "1000.0"),
}

# `{kind}` is an expression of that kind, and `{test}` a condition that reads a variable.
_FORMS = {
    "bool": (
        "({i32} < {i32})",
        "({i32} < {i32} <= {i32})",
        "({i64} >= {i32})",
        "({i64} < {u32})",
        "({u32} > 2500000000)",
        "(int({u64}) > 2**62)",
        "(int({u32} % 9) - 4 < 0)",
        "({f32} > {f32})",
        "({f32} != {i32})",
        "(not {i32})",
        "bool({f32})",
        "({bool} and {bool})",
        "({bool} or {bool})",
        "({bool} ^ {bool})",
        "({test} is True)",
        "({test} is not False)",
        "(abs({i32}) is None)",
        "(max({bool}, {bool}) is True)",
    ),
    "i32": (
        "(({i32} + {i32}) % 100000)",
        "(({i32} - {i32}) // 2)",
        "({i32} % 300 * ({i32} % -300))",
        "(~(+{i32}) // 3)",
        "(({i32} >> {i32} % 5) ^ {i32} % 64) % 100000",
        "(({i32} % 9) ** ({i32} % 5))",
        "abs({i32} % 1000 - 500)",
        "min({i32}, {i32}, {i32})",
        "({i32} if {test} else {i32})",
        "(99999 if {test} else -5)",
        "({i32} and {i32})",
        "({i32} or {i32})",
        "({bool} + {bool})",
        "(~(+{bool}))",
        "int({bool})",
        "int({f32})",
        "fr.i32({i64} % 100000)",
        "fr.i32({u32} % 100000)",
        "(fr.u8({i32} % 256) * fr.i16({i32} % 300))",
        "TABLE[{i32} % 6 - 3]",
        "({i32}, {i32}, 4)[{i32} % 3 - 1]",
        "({i32}, {i32})[{bool}]",
        "noted(log, {i32})",
    ),
    "u32": (
        "(fr.u32({i32} % 1000) * 4000000)",
        "({u32} // 2 + {u32} // 2)",
        "({u32} % 1000 + 3000000000)",
        "({u32} ^ {u32} >> 3)",
        "max({u32}, {u32})",
        "({u32} if {test} else {u32})",
        "fr.u32({u64} >> 32)",
    ),
    "i64": (
        "(fr.i64({i32}) * {i32})",
        "({i64} % 100003 * ({i64} % 100003))",
        "(({i64} + {i64}) // 2)",
        "({i64} // 2 - {u32})",
        "int({i64})",
        "(int({u32}) - {i32})",
        "fr.i64(int({u64} % 1000) - 500)",
        "fr.i64(int({u64}) // 2**24)",
        "(int({u64}) % ({i32} % 1000 + 1))",
        "({i64} & (1 << SHIFTS[{i32} % 3]) - 1)",
        "({i64} & (1 << (40 if {test} else 8)) - 1)",
        "({i64} if {test} else {i32})",
        "({i32} if {test} else {i64})",
        "fr.i64({u32} if {test} else -1)",
        "fr.i64(16777217.0)",
        "fr.i64(TABLE[{i32} % 3] * (99999 if {test} else 2))",
        "min({i64}, {i32})",
    ),
    "u64": (
        "(fr.u64({u32}) * 4000000000)",
        "({u64} % 100003 * ({u64} % 100003))",
        "({u64} ^ {u64} >> 7)",
        "({u64} // 2 + {u32})",
    ),
    "f32": (
        "(({f32} + {f32}) % 1024)",
        "({f32} * {f32} // 1 % 512)",
        "({i32} % 4000 / 4)",
        "({f32} * 1048576 * 1024 / 2**30)",
        "(({f32} % 4) ** 2.0 * 4)",
        "(-{f32})",
        "max({f32}, {f32})",
        "fr.floor({f32})",
        "float({bool})",
        "(fr.f16({f32} % 16) + 0.25)",
        "(({f32} % 8 if {test} else {i32} % 50) + 0.25)",
        "(({f32} % 8 or {i32} % 50) + 0.5)",
        "(WEIGHTS[{i32} % 3] * 1.0)",
    ),
}


class Expressions:
    """Writes expressions over `variables`, a dict from name to kind, and calls of `helpers`."""

    def __init__(self, rng, helpers):
        self.random, self.helpers, self.variables = rng, helpers, {}

    def named(self, kind):
        return [name for name, its in self.variables.items() if its == kind]

    def of(self, kind, depth=2):
        pick, chance = self.random.choice, self.random.random()
        helpers = [helper for helper in self.helpers if helper.kind == kind]
        if depth and helpers and chance < 0.15:
            return pick(helpers).call(self, depth - 1)
        if depth and chance < 0.8:
            return f"({self.fill(pick(_FORMS[kind]), depth - 1)})"
        names = self.named(kind)
        return pick(names if names and self.random.random() < 0.8 else _LITERALS[kind])

    def fill(self, form, depth=1):
        def part(match):
            return self.test(depth) if match[1] == "test" else self.of(match[1], depth)

        return re.sub(r"\{(\w+)\}", part, form)

    def test(self, depth=1):
        """A condition that reads a local, so that it is typed as at run time even if constant."""
        name = self.random.choice(self.named("i32"))
        form = self.random.choice(["({} % 2 == 0)", "({} > {{i32}})", "({} % 3 != {{i32}} % 3)"])
        return self.fill(form.format(name), depth)

    def narrower(self, kind, depth=1):
        """An expression of `kind`, or of a narrower kind that converts to `kind` implicitly."""
        return self.of(self.random.choice([kind, *NARROWER.get(kind, ())]), depth)
