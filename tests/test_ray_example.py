"""examples/ray_batch.py on a cluster of two nodes, which the test starts on loopback."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ray"), reason="ray[data] is not installed"),
]

EXAMPLE = Path(__file__).parents[1] / "examples/ray_batch.py"
PRIVATE = {
    # Despite its name this acts everywhere: a node takes the loopback address, and does not look
    # for its own by opening a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_AUTH_MODE": "disabled",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes of one core each. RAY_ADDRESS names them."""
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)  # before the import, which reads them
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER
    # With the dashboard and usage statistics off, this process would still start, and would ask
    # the clouds' metadata services where it is.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
    # Accelerators that are given a count are not looked for, which for a TPU is a request too.
    options = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Unix sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster(enable_token_auth=False)
        try:
            for _ in range(2):
                assert cluster.add_node(no_monitor=True, **options).node_ip_address == "127.0.0.1"
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def folder():
    hub = pytest.importorskip("huggingface_hub", reason="the llm extra is not installed")
    files = ["*.json", "model*.safetensors"]
    return hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)


def test_every_prompt_gets_its_own_answer(folder, cluster, tmp_path):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}
    rows = [
        {"id": f"{n:03}", "note": "\u2028", "prompt": f"What is the capital of {country}?"}
        for n, country in enumerate([*capitals] * 2)
    ]
    (tmp_path / "prompts.jsonl").write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in rows), "utf-8-sig"
    )
    options = "--model", folder, "--workers", "2", "--batch", "2", "--max-tokens", "8"
    command = [sys.executable, EXAMPLE, "prompts.jsonl", "answers", *options]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)

    files = (tmp_path / "answers").iterdir()
    found = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    found.sort(key=lambda row: row["id"])
    answers = [row.pop("answer") for row in found]
    assert found == rows
    for answer, capital in zip(answers, [*capitals.values()] * 2, strict=True):
        assert capital in answer
    workers = cluster.global_state.actor_table(None).values()
    nodes = [w["Address"]["NodeID"] for w in workers if "Answerer" in w["ActorClassName"]]
    assert len(nodes) == len(set(nodes)) == 2
