"""Models on the Hub, against a server on loopback that answers as the Hub does."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import pytest

from llm.saved_models import TEMPLATE, save_model, write

pytestmark = pytest.mark.slow

MODEL = "owner/model"
SHARDS = "part-1.safetensors", "pytorch_model-2.safetensors"
UNNEEDED = "consolidated.safetensors", "onnx/config.json", "pytorch_model.bin", "vocab.json"

LOAD = """
import sys
import ferrule as fr
from ferrule.llm._checkpoint import Checkpoint
try:
    model = Checkpoint(sys.argv[1])
    print(model.tokenizer.encode("the fox"), sorted(model.end_tokens), model.repetition_penalty)
    print(sorted(model.weight_names()), model.read("model.norm.weight", (32,)))
except fr.Error as error:
    print("refused:", error)
"""
LOAD_IN_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""


class Hub(http.server.ThreadingHTTPServer):
    """Serves `folder` as MODEL. `failing` maps the end of a path to a status and an error code."""

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.home = folder, home
        self.requests, self.downloads, self.failing = [], [], {}

    def run(self, model=MODEL, source=LOAD, offline=False):
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        self.requests.clear()
        self.downloads.clear()
        command = [sys.executable, "-c", source, model]
        return subprocess.check_output(command, env=environment, text=True)

    def answer(self, path):
        """The status, the headers and the body."""
        paths = sorted(p for p in self.folder.rglob("*") if p.is_file())
        files = {str(p.relative_to(self.folder)): p.read_bytes() for p in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        headers = {"X-Repo-Commit": commit}
        for end, (status, code) in self.failing.items():
            if path.endswith(end):
                return status, {"X-Error-Code": code}, b""
        if f"/{MODEL}" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if path.startswith("/api/") and "/tree/" not in path:
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return 200, headers, json.dumps(info).encode()
        if path.endswith(("/tree/main", f"/tree/{commit}")):
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files
            ]
            return 200, headers, json.dumps(tree).encode()
        if "/resolve/" in path and (name := path.split("/", 5)[-1]) in files:
            return 200, headers | {"ETag": f'"{tags[name]}"'}, files[name]
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        self.server.requests.append(self.path)
        status, headers, body = self.server.answer(self.path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if "/resolve/" in self.path:
            self.server.downloads.append(self.path.split("/", 5)[-1])
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "repository"
    save_model(folder, SHARDS)
    write(folder, "generation_config.json", {"eos_token_id": 3, "repetition_penalty": 1.25})
    write(folder, "chat_template.jinja", f"dog {TEMPLATE}")
    for file in UNNEEDED:
        write(folder, file, {"unneeded": file})
    with Hub(folder, tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def from_the_folder(hub):
    printed = hub.run(str(hub.folder))
    assert "[2, 3] 1.25" in printed
    assert hub.requests == []
    return printed


def test_exactly_the_needed_files_are_downloaded_once(hub):
    want = from_the_folder(hub)
    assert hub.run() == want
    assert sorted(hub.downloads) == sorted(set(os.listdir(hub.folder)) - {*UNNEEDED, "onnx"})
    assert hub.run() == want
    assert len([path for path in hub.requests if MODEL in path]) == 1
    assert hub.run(offline=True) == want
    assert hub.requests == []
    hub.failing = {"": (503, "")}
    assert hub.run() == want


def test_a_new_commit_is_used_and_remembered(hub):
    old = hub.run()
    write(hub.folder, "chat_template.jinja", TEMPLATE)
    assert hub.run() == from_the_folder(hub) != old
    assert hub.run(offline=True) == from_the_folder(hub)


def test_offline_from_a_cache_that_transformers_filled(transformers, hub):
    hub.run(source=LOAD_IN_TRANSFORMERS)
    assert hub.run(offline=True) == from_the_folder(hub)


def test_a_download_that_failed_is_never_taken_for_an_absent_file(hub):
    for file in "generation_config.json", "chat_template.jinja", SHARDS[1]:
        hub.failing = {file: (403, "")}
        assert f"refused: cannot download {file} of {MODEL}" in hub.run()
        assert "refused: the Hub's cache has no" in hub.run(offline=True)
    hub.failing = {}
    assert hub.run() == from_the_folder(hub)


def test_a_quantized_model_is_refused_before_its_download(hub):
    write(hub.folder, "config.json", {"quantization_config": {"quant_method": "gptq"}})
    assert "is quantized with gptq" in hub.run()
    assert hub.downloads == ["config.json"]


def test_a_repository_of_gguf_files_is_named(hub):
    (hub.folder / "config.json").rename(hub.folder / "model-Q8_0.gguf")
    assert "holds GGUF files" in hub.run()
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("model", "failing", "offline", "cause"),
    [
        (MODEL, {"config.json": (401, "GatedRepo")}, False, "is gated; ask for access"),
        (MODEL, {"": (503, "")}, False, "503"),
        (MODEL, {}, True, "unset HF_HUB_OFFLINE"),
        ("owner/other", {}, False, "neither a folder nor a model on the Hub"),
        ("my model", {}, False, "neither a folder nor a model on the Hub"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, model, failing, offline, cause):
    hub.failing = failing
    (line,) = hub.run(model, offline=offline).splitlines()
    assert line.startswith("refused:")
    assert cause in line
