"""Compiles MSL for the host: `compile.py CLANG DIRECTORY LANGUAGE`, with the source on stdin.

On success it prints the path of a shared object in DIRECTORY. Otherwise it prints the diagnostics
and exits with 1. LANGUAGE is 3.1 or 4.0. With --prepare in its place, this empties DIRECTORY and
precompiles the standard library into it.

Each source that compiled stays beside its object, so that CI can give it to Apple's compiler.
"""

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator

HERE = os.path.dirname(os.path.abspath(__file__))
UNDEFINED = "signed-integer-overflow,integer-divide-by-zero,shift-exponent,float-cast-overflow"
FLAGS = [
    *(
        "-std=c++20",
        "-Werror=pre-c++20-compat-pedantic",
    ),  # MSL 4 is C++17, and 3.1 C++14; our headers are not
    *("-nostdinc", "-isystem", HERE, "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
    *("-fsigned-char", "-ffp-contract=off", "-flax-vector-conversions=none", "-fno-math-errno"),
    *("-Xclang", "-cl-single-precision-constant", "-Xclang", "-ffloat16-excess-precision=none"),
    # In clang a C cast may change the address space, and reinterprets a vector's bits. In MSL it
    # does neither, so C casts are refused.
    "-Werror=old-style-cast",
    *(f"-fsanitize={UNDEFINED},array-bounds", "-fsanitize-trap=all"),
    *("-O1", "-march=native", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
]
# By language: what comes before the source. Even safe math fuses within a statement.
PREAMBLES = {
    "3.1": '#define __METAL_VERSION__ 310\n#pragma clang diagnostic error "-Wpre-c++17-compat"\n',
    "4.0": "#define __METAL_VERSION__ 400\n#define coherent(scope)\n",
}
FUSES = "#pragma clang fp contract(on)\n"

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\(([^\]]*)\))?\s*\]\]")
KERNEL = re.compile(
    r"((?:\[\[[^\]]*\]\]\s*)*)(?:\bkernel|\[\[kernel\]\])\s+void\s+(\w+)\s*\(([^{;]*)\)\s*\{"
)
THREADGROUP_VARIABLE = re.compile(r"(?<=[;{}])(\s*)threadgroup\s+([\w:<>, ]+) (\w+)(\[[^;,]*\])?;")
TILE_STEP = re.compile(r"FR_INLINE (void fr_(tile_\w+|stage|multiply)\()")
BUFFER_POINTER = re.compile(r"\*(\s*\w+\s*\[\[\s*buffer\b)")
VECTOR = re.compile(r"\b(float|half|bfloat|u?char|u?short|u?int|ulong)([234])\s*\(")


def registration(name: str, attributes: str, parameters: str) -> str:
    """Defines the sim::Kernel of an entry point, on one line."""
    arguments, slots, threadgroup_slots = [], [], ["0"]
    for position, (attribute, index) in enumerate(ATTRIBUTE.findall(parameters)):
        kind = f"decltype(sim::parameter<{position}>({name}))"
        if attribute == "buffer":
            arguments.append(f"sim::Buffer<{kind}>::from(bound.buffer[{index}])")
            slots.append(f"made.slots[{index}] = sim::Buffer<{kind}>::slot;")
        elif attribute == "threadgroup":
            arguments.append(f"sim::shared({kind}(), bound.shared[{index}])")
            threadgroup_slots.append(f"1u << {index}")
        else:
            arguments.append(f"sim::id<{kind}>(ids.{attribute})")
    limit = dict(ATTRIBUTE.findall(attributes)).get("max_total_threads_per_threadgroup", "0")
    begin, end = f"__start_sim_shared_{name}", f"__stop_sim_shared_{name}"
    return (
        '_Pragma("clang diagnostic push") '
        r'_Pragma("clang diagnostic ignored \"-Wpre-c++17-compat\"") '
        f'extern "C" __attribute__((weak, visibility("hidden"))) char {begin}[], {end}[]; '
        f"static void sim_run_{name}(const sim::Bindings& bound, const sim::Thread& ids) "
        f"{{ {name}({', '.join(arguments)}); }} "
        f"static constexpr sim::Kernel sim_{name} = [] {{ sim::Kernel made{{SIM_NAME({name}), "
        f"sim_run_{name}, {{}}, {' | '.join(threadgroup_slots)}, {limit}, {begin}, {end}}}; "
        f"{' '.join(slots)} return made; }}(); "
        f'__attribute__((used, section("sim_kernels"))) static auto* sim_at_{name} = &sim_{name}; '
        '_Pragma("clang diagnostic pop")'
    )


def end_of_body(source: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(source, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    return len(source)


def known_bugs(source: str) -> Iterator[str]:
    """What others report Apple's compiler to crash on or get wrong, where `source` has it.

    The rules on loops read the text as ferrule's emitter prints it, so they cover only that.
    """
    if re.search(r"cooperative_tensor<\s*decltype", source):
        yield "an operand's type has an address space, which macOS 27 refuses"
    kernel = KERNEL.search(source)
    if not kernel or "FrBlock<" not in kernel[3]:
        return
    body = source[kernel.end() :]
    if re.search(r"\bwhile \(|\bfor \(;;", body):
        yield "a loop with no counter can crash the compiler"
    arrays = set(re.findall(r"^ *device [\w ]+\*(?: const)? (\w+) =", body, re.M))
    for loop in re.finditer(r"\bfor \(.*\{", body):
        inside = body[loop.end() : end_of_body(body, loop.end())]
        stored = re.findall(r"(\w+)\[[^]]*\] = |fr_store\((\w+)", inside)
        loaded = re.findall(r"\((\w+)\[|fr_load<\d+>\((\w+)", inside)
        for name in arrays & set(map("".join, stored)) & set(map("".join, loaded)):
            yield f"a loop loads and stores {name}, and may not see its own stores"


def to_cpp(source: str) -> str:
    """Rewrites MSL as C++, keeping line numbers so that diagnostics point at the source."""
    source = COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), source)
    # Unrolling and inlining change no result, and make a kernel with tiles slow to compile.
    source = source.replace('_Pragma("clang loop unroll(full)")', "")
    source = source.replace("#pragma METAL fp contract", "#pragma clang fp contract")
    source = TILE_STEP.sub(r"static __attribute__((noinline)) \1", source)
    source = VECTOR.sub(r"sim::make_vector<\1, \2>(", source)
    source = re.sub(r"\breinterpret_cast\b", "sim::checked_cast", source)
    source = re.sub(r"\b(\d+\.\d*)h\b", r"\1f16", source)
    for kernel in reversed(list(KERNEL.finditer(source))):
        attributes, name, parameters = kernel.groups()
        end = end_of_body(source, kernel.end())
        # A kernel's threadgroup variables share a linker section, whose bounds give their size.
        variable = (
            rf'\1__attribute__((section("sim_shared_{name}"))) static \2 sim_\3\4; '
            r"auto& \3 = *sim::shared<\2\4>(nullptr, &sim_\3);"
        )
        body = THREADGROUP_VARIABLE.sub(variable, source[kernel.end() - 1 : end])
        # MSL forbids two buffer arguments to overlap, so the compiler may assume that none do.
        head = BUFFER_POINTER.sub(r"* __restrict \1", kernel[0][:-1])
        head = re.sub(r"^\s*kernel\b", "", ATTRIBUTE.sub("", head))
        head = "\n" * (kernel[0].count("\n") - head.count("\n")) + head
        entry = f"static {head}{body} {registration(name, attributes, parameters)}"
        source = source[: kernel.start()] + entry + source[end:]
    return (
        f'#line 1 "program_source"\n{source}\n'
        'extern "C" __attribute__((weak, visibility("hidden"))) '
        "const sim::Kernel *const __start_sim_kernels[], *const __stop_sim_kernels[];\n"
        "sim::Library metal_sim_library{__start_sim_kernels, __stop_sim_kernels};\n"
    )


def prepare(clang: str, directory: str) -> None:
    os.makedirs(directory, exist_ok=True)
    for name in os.listdir(directory):
        os.remove(f"{directory}/{name}")
    # Go through an #include, so that clang treats metal_stdlib as a system header.
    with open(f"{directory}/stdlib.h", "w") as header:
        header.write("#include <metal_stdlib>\n")
    command = [clang, *FLAGS, "-x", "c++-header", header.name, "-o", f"{directory}/stdlib.pch"]
    subprocess.run(command, check=True)
    # Kernels link with compiler-rt, since libgcc has no conversion from float to bfloat.
    builtins = subprocess.check_output([clang, "--rtlib=compiler-rt", "-print-libgcc-file-name"])
    os.symlink(builtins.strip(), f"{directory}/builtins.a")


def build(clang: str, directory: str, language: str, source: bytes) -> None:
    path = f"{directory}/{hashlib.sha256(source).hexdigest()}.metal{language}.so"
    if not os.path.exists(path):
        if bug := next(known_bugs(source.decode()), None):
            print(f"error: {bug}")
            sys.exit(1)
        partial = f"{path}.{os.getpid()}"
        command = [clang, *FLAGS, "-include-pch", f"{directory}/stdlib.pch", "-x", "c++", "-c", "-"]
        text = (PREAMBLES[language] + FUSES + to_cpp(source.decode())).encode()
        if subprocess.run(
            [*command, "-o", f"{partial}.o"], input=text, stderr=sys.stdout
        ).returncode:
            sys.exit(1)
        # Call ld directly, which saves starting clang again. libm is in the process already.
        objects = [f"{partial}.o", f"{directory}/builtins.a"]
        subprocess.run(["ld", "-shared", *objects, "-o", partial], stderr=sys.stdout, check=True)
        os.remove(f"{partial}.o")
        with open(path.removesuffix(".so") + ".metal", "wb") as kept:
            kept.write(source)
        os.replace(partial, path)
    # The path gets a line of its own, after any warnings.
    sys.stdout.write("\n" + path)


if __name__ == "__main__":
    if sys.argv[3:] == ["--prepare"]:
        prepare(*sys.argv[1:3])
    else:
        build(*sys.argv[1:4], sys.stdin.buffer.read())
