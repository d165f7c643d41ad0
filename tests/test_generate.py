"""`ferrule generate`, `ferrule chat` and the examples that run SmolLM2, against transformers' ids.

Most tests call the command in this process, and lend it one model that is loaded once.
"""

import io
import json
import os
import pty
import runpy
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import ferrule as fr
from ferrule import llm
from ferrule.__main__ import main
from ferrule.llm import _command

pytest.importorskip("tokenizers", reason="the llm extra is not installed")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
ORACLE = json.loads((ROOT / "tests/oracle/SmolLM2-135M-Instruct.json").read_bytes())
SKY, CAFE, STORY, _ = ORACLE["cases"]
COMMAND = [sys.executable, "-m", "ferrule"]
EXACT = ["--device", "cpu", "--precision", "exact"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def model():
    with llm.load(ORACLE["model"], device="cpu", precision="exact") as loaded:
        yield loaded


@pytest.fixture
def submitted(model, monkeypatch):
    """Lends `model` to the command. Gives the list of the (ids, options) that it is asked for."""
    calls, stream = [], model.stream

    def record(ids, **options):
        calls.append((ids, options))
        return stream(ids, **options)

    monkeypatch.setattr(llm, "load", lambda *_, **__: nullcontext(model))
    monkeypatch.setattr(model, "stream", record)
    return calls


@pytest.fixture
def run(submitted, monkeypatch, capsys):
    """Runs the command, and gives its status, its output and the last line of its errors."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        status = main([*map(str, arguments), "--device", "cpu"])
        out, err = capsys.readouterr()
        return status, out, err.rstrip().rpartition("\n")[2]

    return run


def objects(out):
    return [json.loads(line) for line in out.splitlines()]


def test_the_example_streams_transformers_text_and_a_second_run_compiles_nothing():
    def example(*options):
        script = [sys.executable, ROOT / "examples/generate.py", CAFE["user_text"]]
        command = [*script, "--device", "cpu", "--max-tokens", "48", *options]
        return subprocess.run(command, check=True, encoding="utf-8", **PIPES)

    first, second = example(), example("--json")
    assert first.stdout == CAFE["generated_text"] + "\n"
    assert first.stderr.endswith("tokens/s\n")
    assert " 0 kernels compiled" in second.stderr
    answer = json.loads(second.stdout)
    assert min(answer.pop("decode_tokens_per_s"), answer.pop("prefill_tokens_per_s")) > 0
    assert answer == {
        "prompt_ids": CAFE["prompt_ids"],
        "ids": CAFE["generated_ids"],
        "text": CAFE["generated_text"],
    }


def test_the_tutorial_continues_text_as_transformers_does(monkeypatch):
    monkeypatch.setenv("FERRULE_DEVICE", "cpu")
    script = [sys.executable, ROOT / "examples/llama.py", STORY["user_text"]]
    out = subprocess.check_output(script, encoding="utf-8")
    assert out == STORY["user_text"] + STORY["generated_text"] + "\n"


def test_the_command_is_fast_and_the_example_exact_unless_told_otherwise(monkeypatch, capsys):
    def load(name, device, weights, precision):
        raise fr.Error(f"{name} {device.backend} {weights} {precision}")

    monkeypatch.setattr(llm, "load", load)
    arguments = ["Hi", "--device", "cpu"]
    assert main(["generate", *arguments]) == 1
    assert capsys.readouterr().err == f"error: {ORACLE['model']} cpu None fast\n"
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments, "--model=m", "--weights=int4"])
    monkeypatch.delitem(sys.modules, "ferrule.__main__")
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples/generate.py"), run_name="__main__")
    assert capsys.readouterr().err == "error: m cpu int4 exact\n"


def test_sampling_flags_reach_the_model(run, model):
    flags = "--temperature=1.5", "--top-k=40", "--top-p=0.9", "--seed=7", "--max-tokens=8"
    _, out, _ = run("generate", STORY["user_text"], "--raw", "--json", *flags)
    options = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 7, "max_tokens": 8}
    want = model.generate(STORY["prompt_ids"], **options).ids
    assert json.loads(out)["ids"] == want != STORY["generated_ids"][:8]


def test_a_greedy_answer_takes_any_seed_and_any_limit(run, monkeypatch):
    monkeypatch.setattr(llm.Model, "context", len(SKY["prompt_ids"]) + 2)
    flags = "--seed=-1", "--max-tokens=99999999999", "--t", "0", "--json"
    assert (
        json.loads(run("generate", SKY["user_text"], *flags)[1])["ids"] == SKY["generated_ids"][:2]
    )


def test_an_answer_ends_at_the_last_position(run, model, monkeypatch):
    monkeypatch.setattr(llm.Model, "context", len(SKY["prompt_ids"]) + 3)
    assert (
        json.loads(run("generate", SKY["user_text"], "--json")[1])["ids"]
        == (SKY["generated_ids"][:3])
    )


def test_a_file_is_answered_in_order_with_few_requests_outstanding(run, submitted, monkeypatch):
    lines = [
        {"prompt": SKY["user_text"], "id": 7},
        {"prompt": None, "messages": [{"role": "user", "content": CAFE["user_text"]}]},
        {"prompt": STORY["prompt_ids"]},
        {"prompt": SKY["user_text"]},
    ]
    submitted_at_print, print_json = [], _command._print_json

    def record(done):
        submitted_at_print.append(len(submitted))
        print_json(done)

    monkeypatch.setattr(_command, "_WINDOW", 2)
    monkeypatch.setattr(_command, "_print_json", record)
    text = "\n".join(map(json.dumps, lines)).encode()
    status, out, summary = run("generate", "--prompts", "-", "--max-tokens", 4, stdin=text)
    assert [(answer["prompt_ids"], answer["ids"]) for answer in objects(out)] == [
        (case["prompt_ids"], case["generated_ids"][:4]) for case in (SKY, CAFE, STORY, SKY)
    ]
    assert (status, submitted_at_print) == (0, [2, 3, 4, 4])
    assert summary.startswith("4 of 4 prompts answered: 16 tokens")


@pytest.mark.parametrize(
    "form", ["{}\n{}", "\ufeff{}\r\n\r\n \t\r\n{}\r\n\r\n", "{}\r{}\r", "\ufeff{}\n\ufeff{}\n"]
)
def test_however_a_file_was_saved_its_prompts_are_the_same(run, model, tmp_path, form):
    prompts = ["a\u2028b\x85c\u2029", " 007\r\n"]
    lines = (json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    (path := tmp_path / "p.jsonl").write_bytes(form.format(*lines).encode())
    status, out, _ = run("generate", "--prompts", path, "--raw", "--max-tokens", 1)
    assert status == 0
    assert [a["prompt_ids"] for a in objects(out)] == [model.encode(p, raw=True) for p in prompts]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "a",}', "not JSON at column 16"),
        (b'{"prompt": "caf\xe9"}', "column 16 is not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "save the file as UTF-8"),
        (b'"a"', '"a" is not a JSON object'),
        (b'{"Prompt": "a"}', 'no prompt among the fields ["Prompt"]'),
        (b'{"prompt": [1, true]}', '"prompt" is [1, true]; it must be text'),
        (b'{"prompt": 7}', '"prompt" is 7; it must be text'),
        (b'{"messages": "a"}', '"messages" is "a"; it must be a list'),
        (b'{"prompt": "a", "messages": []}', "keep one"),
        (b'{"messages": [{"role": "user"}]}', "content"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": [1, 49152]}', "ids must be 0 to 49151"),
        pytest.param(b'{"prompt": "%s"}' % (b"a " * 9000), "8192", id="long"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_before_anything_runs(run, submitted, tmp_path, line, complaint):
    (path := tmp_path / "p.jsonl").write_bytes(b'{"prompt": "a"}\r\n\r\n' + line)
    status, out, error = run("generate", "--prompts", path)
    assert (status, out, submitted) == (1, "", [])
    assert error.startswith(f"error: {path}, line 3: ") and complaint in error


def test_a_request_that_fails_keeps_its_line_and_the_rest_are_answered(run, monkeypatch):
    result = llm.Stream.result

    def fail_the_story(stream):
        if (done := result(stream)).prompt_ids == STORY["prompt_ids"]:
            raise llm.CheckpointError("the logits are NaN")
        return done

    monkeypatch.setattr(llm.Stream, "result", fail_the_story)
    text = "\n".join(json.dumps({"prompt": case["prompt_ids"]}) for case in (STORY, SKY)).encode()
    status, out, _ = run("generate", "--prompts", "-", "--max-tokens", 1, stdin=text)
    failed, answered = objects(out)
    assert (status, failed, answered["text"]) == (1, {"error": "the logits are NaN"}, "The")


def test_a_chat_remembers_its_turns_and_leaves_out_a_bad_one(run, model, submitted):
    lines = b"\xef\xbb\xbfMy name is Ada.\r\n\r\ncaf\xe9\r\nWhat is my name?"
    status, out, _ = run("chat", "--system", "Be brief.", "--max-tokens", 6, stdin=lines)
    first, _ = out.splitlines()
    turns = {"system": "Be brief.", "user": "My name is Ada.", "assistant": first}
    turns = [*turns.items(), ("user", "What is my name?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    assert [ids for ids, _ in submitted] == [model.encode(messages[:2]), model.encode(messages)]
    assert status == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "one of the arguments prompt --prompts is required"),
        (["a", "--prompts", "p"], "not allowed with"),
        (["caf\udce9"], "not valid UTF-8"),
        (["a", "--max-tokens", "0"], "0 is outside 1 to"),
        (["a", "--max-tokens", "1.5"], "invalid int value"),
        (["a", "--temperature", "nan"], "nan is outside 0 to"),
        (["a", "--top-p", "90"], "90 is outside 0 to 1"),
    ],
)
def test_a_bad_flag_is_refused(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", *arguments])
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--prompts", "absent.jsonl"], "absent.jsonl"),
        (["a", "--model", "./absent"], "absent"),
        (["a", "--device", "abacus"], "there is no backend 'abacus'"),
    ],
)
def test_what_cannot_run_gets_one_line(capsys, arguments, complaint):
    assert main(["generate", "--device", "cpu", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and complaint in line


def test_without_the_extra_only_the_models_commands_are_refused():
    def ferrule(*arguments):
        hide = "import sys; sys.modules.update(huggingface_hub=None, tokenizers=None, jinja2=None)"
        code = f"{hide}; from ferrule.__main__ import main; sys.exit(main())"
        return subprocess.run([sys.executable, "-c", code, *arguments], text=True, **PIPES)

    assert "cpu: " in ferrule("info").stdout
    assert "--prompts FILE" in ferrule("generate", "--help").stdout
    (line,) = ferrule("generate", "Hi", "--device", "cpu").stderr.splitlines()
    assert "ferrule[llm]" in line


@pytest.mark.parametrize(("how", "status"), [("Ctrl-C", 130), ("closed pipe", 141)])
def test_a_stream_ends_quietly(model, how, status):
    command = [*COMMAND, "generate", "你好 你好 你好", "--raw", "--max-tokens", "4000", *EXACT]
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **PIPES
    ) as child:
        assert b"??" in child.stdout.read(4)  # in place of what the terminal cannot show
        child.send_signal(signal.SIGINT) if how == "Ctrl-C" else child.stdout.close()
        assert child.wait(30) == status
        assert child.stderr.read().splitlines()[-1].endswith(b" s")  # the line about loading


def test_on_a_terminal_ctrl_c_stops_only_the_answer(model):
    ours, theirs = pty.openpty()

    def read_until(text, seen=b""):
        while text not in seen:
            seen += os.read(ours, 1)
        return seen

    command = [*COMMAND, "chat", "--max-tokens", "4000", *EXACT]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as child:
        os.close(theirs)
        try:
            assert b"MB loaded" in read_until(b"> ")
            os.write(ours, SKY["user_text"].encode() + b"\n")
            read_until(b"because")
            child.send_signal(signal.SIGINT)
            assert b"violet" not in read_until(b"> ")
            os.write(ours, b"What is the capital of France? Answer in one word.\n")
            assert b"Paris" in read_until(b"> ")
            os.write(ours, b"\x04")
            assert child.wait(30) == 0
        finally:
            child.kill()
            os.close(ours)
