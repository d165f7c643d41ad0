"""Seeded Python functions on small integers, for which Python says what a kernel must give."""

import importlib.util
import random

_VARIABLES = "abcde"


def load(path, source):
    """Imports `source` from a file, where the front end can read it."""
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def functions(seed):
    """Defines `main(a, b)`, which calls `helper`. Either may read a variable before it is set."""
    writer = _Writer(seed)
    return (
        "TABLE = (3, -1, 4)\nON, OFF = True, False\n"
        + writer.function("helper")
        + writer.function("main")
    )


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def function(self, name):
        self.name, self.known, self.whiles = name, ["a", "b"], 0
        lines = self.block(0, in_loop=False, length=6)
        lines.append(
            f"return ({' + '.join(f'{n + 2} * {v}' for n, v in enumerate(self.known))}) % 1000"
        )
        return "".join(f"{line}\n" for line in [f"def {name}(a, b):", *self.indented(lines)])

    def indented(self, lines):
        return [f"    {line}" for line in lines]

    def expression(self, depth=2):
        pick = self.random.choice
        if not depth or self.random.random() < 0.25:
            return pick([*self.known, *self.known, str(self.random.randint(-3, 9))])
        forms = ["({} + {})", "({} - {})", "({} * {} % 97)", "({} % 5)", "({} // 3)", "min({}, {})"]
        forms += [
            "({} if {} > {} else {})",
            "({} and {})",
            "({} or {})",
            "int({} < {} <= {})",
            "int(not {})",
        ]
        forms += ["helper({}, {})"] * (self.name == "main")
        return pick(forms).format(*(self.expression(depth - 1) for _ in range(4)))

    def target(self):
        name = self.random.choice(_VARIABLES)
        self.known += [name] * (name not in self.known)
        return name

    def block(self, depth, *, in_loop, length=None):
        count = length or self.random.randint(1, 3)
        return [line for _ in range(count) for line in self.statement(depth, in_loop)]

    def nested(self, depth, *, in_loop):
        known = list(self.known)
        lines = self.indented(self.block(depth + 1, in_loop=in_loop))
        if self.random.random() < 0.8:  # otherwise its variables are used after it
            self.known = known
        return lines

    def statement(self, depth, in_loop):
        pick, value = self.random.choice, self.expression
        kinds = (
            ["assign"] * 3
            + ["update", "pair"]
            + ["if", "if", "for", "unrolled", "while"] * (depth < 3)
        )
        match pick(kinds + ["jump"] * bool(depth)):
            case "assign":
                text = pick([f"{value()} % 1000", value(0)])
                return [f"{self.target()} = {text}"]
            case "update":
                return [f"{pick(self.known)} {pick(['+=', '-=', '^='])} {value(1)} % 50"]
            case "pair":
                text = f"{value(0)}, {value(1)} % 1000"
                return [f"{self.target()}, {self.target()} = {text}"]
            case "if":
                test = pick([f"{value(1)} > {value(1)}", f"{value(1)} % 2", value(0), "ON", "OFF"])
                lines = [f"if {test}:", *self.nested(depth, in_loop=in_loop)]
                if self.random.random() < 0.5:
                    lines += [
                        pick(["else:", f"elif {value(1)}:"]),
                        *self.nested(depth, in_loop=in_loop),
                    ]
                return lines
            case "for":
                bounds = pick([f"{value(1)} % 4", "2", "0", f"{value(0)} % 5, -1, -2"])
                return [
                    f"for {self.target()} in range({bounds}):",
                    *self.nested(depth, in_loop=True),
                ]
            case "unrolled":
                total, name = pick(self.known), self.target()
                first = f"    {total} += TABLE[{name}]"
                return [f"for {name} in range(3):", first, *self.nested(depth, in_loop=False)]
            case "while":
                self.whiles += 1
                fuel, head = f"fuel{self.whiles}", value(1)
                start = [f"{fuel} = 3", f"while {fuel} and {head} != 1:", f"    {fuel} -= 1"]
                return start + self.nested(depth, in_loop=True)
        jump = pick([f"return {value(1)} % 1000"] + ["break", "continue"] * in_loop)
        return pick([[jump], [f"if {value(1)} % 3 == 0:", f"    {jump}"]])
