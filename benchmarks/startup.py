"""Times `import ferrule`, and measures SmolLM2-135M's warm start and memory use on the CPU.

A warm start is a whole process of `ferrule generate`, up to its first token, with the model in a
local folder and the kernels and files cached. If transformers is installed it is timed in turn with
ferrule, in the faster of bf16 and f32. Memory is what loading and decoding add to a process that
has imported ferrule, over the weights and the KV cache in use. It is read from /proc, on Linux.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from _models import download_smol
from ferrule import llm

PROMPT = "Explain why the sky is blue."
TRANSFORMERS = """
import json, os, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, prompt, dtype = sys.argv[1:]
turn = [{"role": "user", "content": prompt}]
inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
    turn, add_generation_prompt=True, return_dict=True, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
ids = model.generate(**inputs, max_new_tokens=1, do_sample=False)
print(json.dumps({"ids": ids[0, -1:].tolist()}), flush=True)
os._exit(0)  # torch takes a while to shut down, and the token is out by then
"""
IMPORT = """
import numpy, time
began = time.perf_counter()
import ferrule
print(time.perf_counter() - began)
"""


def resident():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmRSS"))


def memory(folder):
    bare, used, cache = resident(), 0, 0
    with llm.load(folder, device="cpu") as model:
        for _ in model.stream(PROMPT, max_tokens=256, ignore_end=True):
            used, cache = max(used, resident() - bare), max(cache, model.stats().bytes_in_use)
    needed = cache + Path(folder, "model.safetensors").stat().st_size
    print(
        f"resident while decoding {used / 1e6:.0f} MB   weights and KV cache {needed / 1e6:.0f} "
        f"MB   ratio {used / needed:.2f}"
    )


def start(*command):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *command], capture_output=True, check=True)
    assert json.loads(done.stdout)["ids"] == [504]  # "The"
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(21)]
    print(f"import ferrule, after NumPy {1000 * statistics.median(imports):.0f} ms")
    folder = download_smol()
    if sys.platform == "linux":
        memory(folder)

    options = "--model", folder, "--device", "cpu", "--max-tokens", "1", "--json"
    commands = [("-m", "ferrule", "generate", PROMPT, *options)]
    if importlib.util.find_spec("transformers"):
        commands += [("-c", TRANSFORMERS, folder, PROMPT, t) for t in ("bfloat16", "float32")]
    table = [[start(*command) for command in commands] for _ in range(1 + rounds)][1:]
    ours, *peers = zip(*table, strict=True)
    versus = ""
    if peers:
        peer = min(peers, key=statistics.median)
        ratio = statistics.median(a / b for a, b in zip(ours, peer, strict=True))
        versus = f"   transformers {statistics.median(peer):.2f} s   ratio {ratio:.2f}"
    print(f"warm start to the first token {statistics.median(ours):.2f} s{versus}")


if __name__ == "__main__":
    main()
