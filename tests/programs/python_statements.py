"""Random functions over the expressions of python_expressions.py.

Each variable keeps one kind. Generated code passes values to `note`, which hashes them in order
into the kernel's output.
"""

import itertools
from dataclasses import dataclass

from programs.python_expressions import KINDS, NARROWER, Expressions

_LONG = (31, 32, 33, 40)  # trip counts, on both sides of the unrolling limit
_TYPES = {"bool": "fr.bool_", **{kind: f"fr.{kind}" for kind in KINDS[1:]}}
_AS_I64 = {"u64": "fr.i64({} % 1000003)", "f32": "int({} * 4)"}
# These overflow if the value has a narrower type than its kind.
_SQUARED = {
    "i64": "{0} % 100003 * ({0} % 100003)",
    "u64": "{0} % 100003 * ({0} % 100003)",
    "f32": "{0} * 1048576 * 1024 / 2**30",
}


def indented(lines):
    return [f"    {line}" for line in lines]


@dataclass
class Helper:
    name: str
    kind: str
    parameters: list  # (name, kind, annotation or None, has a default)
    wrapper: str = "{}"

    def call(self, expressions, depth):
        rng, arguments, by_name = expressions.random, ["log"], False
        for name, kind, annotation, has_default in self.parameters:
            if has_default and rng.random() < 0.5:
                by_name = True
                continue
            if annotation == "int":
                value = expressions.of(rng.choice(["f32", "i32"]), rng.choice([0, depth]))
            else:
                value = (expressions.narrower if annotation else expressions.of)(kind, depth)
            if kind == "i32" and rng.random() < 0.4:  # a literal, so the helper's tests fold
                value = rng.choice(["2", "3", "2.5" if annotation else "4"])
            by_name |= rng.random() < 0.15
            arguments.append(f"{name}={value}" if by_name else value)
        return self.wrapper.format(f"{self.name}({', '.join(arguments)})")


class Function:
    """Writes the statements of one function. `result` is the kind that it returns, if any."""

    def __init__(self, rng, helpers, variables, result=None):
        self.random, self.result = rng, result
        self.values = Expressions(rng, helpers)
        self.values.variables = dict(variables)
        self.fixed = set()  # variables that statements must leave alone
        self.outer = set()  # variables that an enclosing block assigned first
        self.annotated = set()
        self.depth = 0
        self.may_break = self.in_template = self.in_long_loop = False
        self.numbers = itertools.count()

    def block(self, length=None):
        count = length or self.random.randint(1, 2)
        return [line for _ in range(count) for line in self.statement()]

    def nested(self, first=(), declares=(), **context):
        """An indented block that starts with what `first()` writes."""
        saved = dict(vars(self)), dict(self.values.variables)
        vars(self).update(context, depth=self.depth + 1, outer=set(self.values.variables))
        self.values.variables.update(declares)
        self.fixed = self.fixed | set(dict(declares))
        lines = [*(first() if first else ()), *self.block()]
        vars(self).update(saved[0])
        self.values.variables = saved[1]
        return indented(lines)

    def name(self, prefix="v"):
        return f"{prefix}{next(self.numbers)}"

    def declare(self, kind):
        self.values.variables[name := self.name()] = kind
        return name

    def note(self, text, kind):
        return f"note(log, {_AS_I64.get(kind, '{}').format(f'({text})')})"

    def show(self, name):
        kind = self.values.variables[name]
        return self.note(_SQUARED.get(kind, "{0}").format(name), kind)

    def show_all(self):
        return [self.show(name) for name in self.values.variables]

    def target(self, kinds=KINDS):
        names = [n for n, k in self.values.variables.items() if k in kinds and n not in self.fixed]
        return self.random.choice(names) if names else None

    def value_for(self, name):
        kind, keeps_type = self.values.variables[name], name in self.outer | self.annotated
        if not (keeps_type and kind in NARROWER):
            return self.values.of(kind)
        return f"+{self.values.narrower(kind, 2)}"  # `v = fr.i32(v)` would ask for the narrow type

    def statement(self):
        simple = [self.new, self.annotate, self.assign, self.assign, self.update, self.swap]
        simple += [self.observe, self.constant, *[self.jump] * bool(self.depth)]
        compound = [self.branch, self.template, self.either, self.loop, self.repeat, self.array]
        compound += [self.array, self.optional, self.accumulate, self.rare]
        return self.random.choice(simple + compound * (self.depth < 2))()

    # Simple statements

    def new(self):
        value = self.values.of(kind := self.random.choice(KINDS))
        return [f"{self.declare(kind)} = {value}"]

    def annotate(self):
        kind = self.random.choice(["i32", "i64", "u64", "f32"])
        if kind == "i32":
            annotation, value = "int", self.values.of("f32", self.random.randint(0, 1))
        elif kind == "f32":
            annotation, value = "float", self.values.fill("{i32} % 1000")
        else:
            annotation, value = _TYPES[kind], self.values.narrower(kind)
        annotation = self.random.choice([annotation, repr(annotation)])
        self.annotated.add(name := self.declare(kind))
        return [f"{name}: {annotation} = {value}", self.show(name)]

    def assign(self):
        name = self.target(("i64", "u64")) if self.random.random() < 0.4 else None
        if not (name := name or self.target()):
            return self.new()
        return [f"{name} = {self.value_for(name)}", self.show(name)]

    def update(self):
        if not (name := self.target(("i32", "i64", "f32"))):
            return self.new()
        kind = self.values.variables[name]
        modulus = {"i32": 100000, "i64": 2**30, "f32": 1024}[kind]
        change = f"{self.random.choice(['+=', '-='])} {self.values.narrower(kind)}"
        return [f"{name} {change}", f"{name} %= {modulus}"]

    def swap(self):
        kind = self.random.choice(KINDS)
        if not (a := self.target([kind])):
            return self.new()
        b = self.target([kind])
        return [f"{a}, {b} = {b}, {self.values.of(kind, 1)}"]

    def observe(self):
        kind = self.random.choice(KINDS)
        return [self.note(self.values.of(kind, 3), kind)]

    def constant(self):
        name, wide = self.name("k"), self.values.of("i64", 1)
        value, use = self.random.choice(
            [
                (self.random.choice([8, 31, 40]), f"{wide} & (1 << {name}) - 1"),
                (100000, f"{name} * {name} + {self.values.of('i32', 1)}"),
                (2**40, f"{wide} % {name}"),
                (-3, f"{self.values.of('u32', 1)} + {name}"),
            ]
        )
        return [f"{name} = {value}", self.note(use, "i64")]

    def jump(self):
        jumps = ["break", "continue"] * self.may_break
        if self.result:
            value = self.values.of if self.in_template else self.values.narrower
            jumps.append(f"return {value(self.result, 1)}")
        if not jumps:
            return self.observe()
        return [f"if {self.values.test()}:", f"    {self.random.choice(jumps)}"]

    # Compound statements

    def branch(self):
        lines = [f"if {self.values.test()}:", *self.nested()]
        if self.random.random() < 0.5:
            lines += [self.random.choice(["else:", f"elif {self.values.test()}:"]), *self.nested()]
        return lines

    def template(self):
        test = self.random.choice(["ON", "not OFF", "OFF", "NOTHING is None"])
        return [f"if {test}:", *self.nested(self.assign, in_template=True)]

    def either(self):
        """A variable that is first assigned in a branch."""
        kind, test = self.random.choice(KINDS), self.values.test()
        values = [self.values.of(kind, 1), self.values.narrower(kind)]
        self.random.shuffle(values)
        name = self.declare(kind)
        lines = [f"if {test}:", f"    {name} = {values[0]}", "else:", f"    {name} = {values[1]}"]
        return [*lines, self.show(name)]

    def steps(self):
        short = self.in_long_loop or self.result or self.random.random() < 0.5
        return self.random.choice((1, 2, 3, 5) if short else _LONG)

    def over(self, bounds, first=(), steps=0, may_break=True):
        """A `for` loop. `first(counter)` writes the start of its body."""
        counter = self.name("j")
        body = self.nested(
            first and (lambda: first(counter)),
            {counter: "i32"},
            may_break=may_break,
            in_long_loop=self.in_long_loop or steps > 5,
        )
        return [f"for {counter} in range({bounds}):", *body]

    def loop(self):
        steps = self.steps()
        forms = [str(steps), "0", "{i32} % 4", "{i32} % 5, -1, -2", "1, 6, {i32} % 3 + 1"]
        bounds = self.values.fill(self.random.choice(forms))
        if self.random.random() < 0.3 and (name := self.target(["i32"])):  # read after the loop
            body = self.nested(may_break=True, in_long_loop=True)
            return [f"for {name} in range({bounds}):", *body, self.show(name)]
        return self.over(bounds, steps=steps)

    def repeat(self):
        fuel, test = self.name("fuel"), self.values.test()
        body = self.nested(lambda: [f"{fuel} -= 1"], may_break=True)
        return [f"{fuel} = 3", f"while {fuel} and {test}:", *body]

    def array(self):
        kind, steps, array = self.random.choice(KINDS[1:]), self.steps(), self.name("a")

        def fill(j):
            return [f"{array}[{j}] = {self.values.of(kind, 1)}"]

        def read(j):
            index = self.random.choice([j, f"{steps - 1} - {j}", f"({j} + 1) % {steps}"])
            if self.random.random() < 0.2:
                index = self.values.fill(f"{{i32}} % {steps}")
            takers = [kind, *(wide for wide, narrow in NARROWER.items() if kind in narrow)]
            if name := self.target(takers[1:]) or self.target(takers):
                return [f"{name} = {array}[{index}]", self.show(name)]
            return [self.note(f"{array}[{index}]", kind)]

        return [
            f"{array} = fr.local({_TYPES[kind]}, {steps})",
            *self.over(steps, fill, steps, may_break=False),
            *self.over(self.random.choice([steps, f"len({array})"]), read, steps),
        ]

    def optional(self):
        """A variable that is None until a loop gives it a number."""
        kind, name = self.random.choice(["i32", "u32", "i64", "f32"]), self.name("p")

        def body(_):
            value = self.values.of(kind, 1)
            reset = [f"if {self.values.test()}:", f"    {name} = None"]
            return self.random.choice(
                [
                    [
                        f"if {name} is not None:",
                        f"    {self.note(name, kind)}",
                        f"{name} = {value}",
                    ],
                    [f"if {name} is None or {value} > {name}:", f"    {name} = {value}"],
                    [f"note(log, {name} == 0)", f"{name} = {value}", *reset],
                ]
            )

        bounds = self.random.choice(["3", self.values.fill("{i32} % 4")])
        after = self.note(f"7 if {name} is None else {name}", kind)
        return [f"{name} = None", *self.over(bounds, body), after]

    def accumulate(self):
        """A variable that starts as the literal 0, and takes the type of what is added to it."""
        kind, steps, name = self.random.choice(["i64", "f32"]), self.steps(), self.name()
        loop = self.over(steps, lambda _: [f"{name} += {self.values.of(kind, 1)} % 25"], steps)
        self.values.variables[name] = kind
        return [f"{name} = 0", *loop, self.show(name)]

    def rare(self):
        """Loops that are right only if expanded, including a triangular nest."""
        j, k, pairs = self.name("j"), self.name("j"), self.name("t")
        return self.random.choice(
            [
                [f"for {j} in range(3):", f"    note(log, position({j}))"],
                [
                    f"for {j} in range(2):",
                    f"    note(log, SHIFTS[{j} + 1] * SHIFTS[{j}] * 10**7)",
                    f"    note(log, 1 << (SHIFTS[{j}] if {j} else 4))",
                ],
                [
                    self.values.fill(f"{pairs} = ({{i32}}, {{i64}}), ({{i64}}, {{i32}})"),
                    f"for {j} in range(2):",
                    f"    for {k} in range({j}, 2):",
                    f"        note(log, {pairs}[{j}][{k} - 1])",
                ],
            ]
        )


def helper(rng, name, helpers):
    """Returns a random `Helper`, and the lines that define it."""
    kinds = ["i32", *rng.choices(KINDS, k=rng.randint(1, 2))]
    parameters, written = [], ["log"]
    for number, kind in enumerate(kinds):
        annotation = rng.choice([None, "int" if kind == "i32" else _TYPES[kind]])
        has_default = number == len(kinds) - 1 and rng.random() < 0.5
        parameters.append((f"x{number}", kind, annotation, has_default))
        text = f"x{number}" + (f": {rng.choice([annotation, repr(annotation)])}" * bool(annotation))
        written.append(text + f" = {Expressions(rng, []).of(kind, 0)}" * has_default)
    made = Helper(name, rng.choice(["i64", *KINDS]), parameters)
    variables = {parameter[0]: parameter[1] for parameter in parameters}
    if rng.random() < 0.25:  # a search, which gives an unsigned position or -1
        made.kind, made.wrapper = "i64", "fr.i64({})"
        test = Function(rng, [], {"j": "u32", **variables}).values.test()
        lines = ["for j in range(fr.u32(x0 % 4)):", f"    if {test}:", "        return j"]
        lines.append("return -1")
    else:
        function = Function(rng, helpers, variables, made.kind)
        early = function.jump() * rng.randint(0, 1)
        lines = [*early, *function.block(2), f"return {function.values.of(made.kind)}"]
    return made, ["@fr.func", f"def {name}({', '.join(written)}):", *indented(lines)]
