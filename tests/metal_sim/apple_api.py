"""Reads Metal's API from three texts: our own header, Apple's metal-cpp, and PyObjC's metadata.

Each reader gives the same kind of facts, so that they can be compared. Nothing is executed.
"""

import ast
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

_NOT_DECLARATIONS = re.compile(
    r"//.*|^#.*| ?API_AVAILABLE\w*(\(macos\(.*?\)\))?|^@(class|protocol) \w+;", re.M
)


@dataclass
class Api:
    methods: dict = field(default_factory=dict)  # (owner, selector): (result, *argument types)
    parents: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    structs: dict = field(default_factory=dict)  # name: its fields, in order
    functions: set = field(default_factory=set)


def _type(text):
    """One spelling for `id<MTLBuffer>` and `const MTL::Buffer*`."""
    if "(^" in text:
        return "block"
    text = re.sub(r"\bid<(\w+)>", r"\1*", re.sub(r"\bconst\b|::", "", text))
    text = text.replace(" ", "").replace("[]", "*")
    return {"BOOL": "bool", "MTLGPUAddress": "uint64_t"}.get(text, text)


def _value(text):
    number, _, shift = text.partition("<<")
    return int(number.strip().rstrip("UL"), 0) << int(shift or 0)


def _enumerators(body):
    return {
        name: _value(value)
        for name, value in re.findall(r"(\w+) = (\d+\w*(?: << \d+)?)\s*(?:,|$)", body.strip())
    }


def ours(header):
    text, api = _NOT_DECLARATIONS.sub("", header), Api()
    for body in re.findall(r"\benum\b[^{;]*\{(.*?)\}", text, re.S):
        found = _enumerators(body)
        assert len(found) == body.count("="), body
        api.constants |= found
    for name, body in re.findall(r"\bstruct (\w+) \{(.*?)\}", text, re.S):
        api.structs[name] = re.findall(r"(\w+)[,;]", body)
    api.functions = set(re.findall(r'extern "C" \S+ (\w+)\(', text))

    for owner, parent, body in re.findall(
        r"@(?:protocol|interface) (\w+) (?:: |<)(\w+)>?(.*?)@end", text, re.S
    ):
        api.parents[owner] = parent
        for declaration in re.sub(r"\{.*?\}", "", body, flags=re.S).split(";")[:-1]:
            for selector, types in _declared(" ".join(declaration.split()), owner):
                api.methods[owner, selector] = tuple(map(_type, types))
    return api


def _declared(declaration, owner):
    if match := re.fullmatch(r"@property(\(.*?\))? (.*) (\w+)", declaration):
        options, kind, name = match.groups("")
        yield name, (kind,)
        if "readonly" not in options:
            yield f"set{name[0].upper()}{name[1:]}:", ("void", kind)
        return
    result, rest = re.fullmatch(r"- \((.*?)\) ?(.*)", declaration).groups()
    parts = re.findall(r"(\w+:) ?\(((?:[^()]|\([^()]*\))*)\)", rest)
    selector = "".join(label for label, _ in parts) or rest
    yield selector, (result.replace("instancetype", f"{owner}*"), *(kind for _, kind in parts))


def metal_cpp(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [n for n in archive.namelist() if re.search(r"/metal_cpp/Metal/\w+\.hpp$", n)]
        text = "\n".join(archive.read(name).decode() for name in names)
    api = Api()
    selectors = dict(re.findall(r'DEF_SEL\(\s*(\w+),\s*"(.*?)"', text))
    definition = (
        r"^_MTL_INLINE (.*?) (MTL4?::\w+)::\w+\((.*)\)(?: const)?\n\{\n.*?PRIVATE_SEL\((\w+)\)"
    )
    for result, owner, parameters, selector in re.findall(definition, text, re.M):
        # Drops each parameter's name, and keeps the brackets of an array.
        kinds = [
            kind if "(^" in kind else re.sub(r"\w+(\[\])?$", r"\1", kind)
            for kind in re.findall(r"(?:[^,(]|\([^)]*\))+", parameters)
        ]
        api.methods[_type(owner), selectors[selector]] = tuple(map(_type, (result, *kinds)))

    # Each declaration belongs to the namespace that was opened last.
    for prefix, part in re.findall(
        r"^namespace (MTL4?)\b(.*?)(?=^namespace|\Z)", text, re.S | re.M
    ):
        for name, parent in re.findall(r"class (\w+) : public NS::\w+<\w+(?:, ([\w:]+))?>", part):
            qualified = _type(parent) if "::" in parent else prefix + parent
            api.parents[prefix + name] = qualified if parent else "NSObject"
        for body in re.findall(r"_MTL_(?:ENUM|OPTIONS)\(.*?\)\s*\{(.*?)\}", part, re.S):
            api.constants |= {prefix + k: v for k, v in _enumerators(body).items()}
    return api


def pyobjc(wheel):
    """Reads PyObjC's metadata, which lists every protocol's methods under NSObject.

    PyObjC omits the methods whose signatures need no annotation.
    """
    with zipfile.ZipFile(wheel) as archive:
        tree = ast.parse(archive.read("Metal/_metadata.py"))
    api = Api()
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name("enums")], ast.Constant(text)):
                api.constants = {k: int(v) for k, v in re.findall(r"\$(\w+)@(\d+)\b", text)}
            case ast.Assign([ast.Name("functions")], ast.Dict(keys)):
                api.functions = {key.value for key in keys}
            case ast.Call(ast.Attribute(_, "createStructType"), [ast.Constant(name), _, fields]):
                api.structs[name.removeprefix("Metal.")] = ast.literal_eval(fields)
            case ast.Call(ast.Name("r"), [ast.Constant(owner), ast.Constant(selector), _]):
                api.methods[owner.decode(), selector.decode()] = ()
    return api


def differences(header, wheels: Path):
    """Yields each declaration in `header` that Apple's sources do not confirm."""
    mine = ours(header)
    cpp = metal_cpp(next(wheels.glob("mlx_metal-*.whl")))
    bridge = pyobjc(next(wheels.glob("pyobjc_*.whl")))
    protocols = set(re.findall(r"@protocol (\w+) <", header))

    for (owner, selector), types in mine.methods.items():
        theirs = cpp.methods.get((owner, selector))
        if theirs != types:
            yield f"-[{owner} {selector}] is {types} here and {theirs} in metal-cpp"
        if owner in protocols and ("NSObject", selector) not in bridge.methods:
            yield f"-[{owner} {selector}] is not in PyObjC"
    for owner, parent in mine.parents.items():
        if cpp.parents.get(owner) != parent:
            yield f"{owner} derives from {parent} here and {cpp.parents.get(owner)} in metal-cpp"
    for name, value in mine.constants.items():
        # This metal-cpp predates macOS 26.4, so only PyObjC has the newest tensor types.
        theirs = {api.constants[name] for api in (cpp, bridge) if name in api.constants}
        if theirs != {value}:
            yield f"{name} is {value} here and {theirs or 'missing'} in Apple's sources"
    for name, fields in mine.structs.items():
        if bridge.structs.get(name) != fields:
            yield f"{name} has {fields} here and {bridge.structs.get(name)} in PyObjC"
    for name in mine.functions - bridge.functions:
        yield f"{name} is not in PyObjC"
