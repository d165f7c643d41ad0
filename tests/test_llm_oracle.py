"""ferrule.llm on SmolLM2, against transformers' recorded output."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ferrule import llm

pytest.importorskip("tokenizers", reason="the llm extra is not installed")

pytestmark = pytest.mark.slow

ORACLE = json.loads((Path(__file__).parent / "oracle/SmolLM2-135M-Instruct.json").read_bytes())
CASES, OPTIONS = ORACLE["cases"], {"max_tokens": 48, "ignore_end": True}
EXPECTED = [case["generated_ids"] for case in CASES]


@pytest.fixture(scope="module")
def model(backend):
    with llm.load(ORACLE["model"], device=backend, precision="exact") as model:
        yield model


def test_the_manuals_example_runs(backend, monkeypatch, capsys):
    """Its fence is not "python", which would make test_docs.py download the model."""
    monkeypatch.setenv("FERRULE_DEVICE", backend)
    manual = (Path(__file__).parents[1] / "docs/llm.md").read_text("utf-8")
    exec(re.search(r"(?s)```py\n(.*?)```", manual)[1], {})
    assert "blue" in capsys.readouterr().out


def test_alone(model):
    for case in CASES:
        answer = model.generate(case["user_text"], raw=not case["chat"], **OPTIONS)
        assert (answer.prompt_ids, answer.ids) == (case["prompt_ids"], case["generated_ids"])


def test_in_one_batch(model):
    answers = model.generate_many([case["prompt_ids"] for case in CASES], **OPTIONS)
    assert [answer.ids for answer in answers] == EXPECTED


def test_from_several_threads(model):
    with ThreadPoolExecutor(len(CASES)) as pool:
        answers = pool.map(lambda case: model.generate(case["prompt_ids"], **OPTIONS), CASES)
    assert [answer.ids for answer in answers] == EXPECTED


def test_a_stream_gives_the_text_piece_by_piece(model):
    stream = model.stream([{"role": "user", "content": CASES[0]["user_text"]}], max_tokens=9)
    pieces = list(stream)
    assert pieces[:4] == ["The", " sky", " is", " blue"]
    assert "".join(pieces) == stream.result().text == CASES[0]["generated_text"][:43]


def test_a_stop_string_ends_the_answer_even_inside_a_token(model):
    stream = model.stream(CASES[0]["user_text"], stop=["nothing", "ue beca"])
    answer = stream.result()
    assert "".join(stream) == answer.text == "The sky is bl"
    assert (answer.ids, answer.finish_reason) == (EXPECTED[0][:5], "stop")


def test_a_chat_ends_its_turn_and_reuses_it(model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = model.generate(messages)
    assert (first.text, first.finish_reason) == ("The capital of France is Paris.", "stop")
    assert first.ids[-1] == 2
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    fed = len(first.prompt_ids + first.ids) - 1
    assert model.generate(messages, max_tokens=1).cached_tokens == fed - fed % 16


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_fast_flips_only_close_calls(weights, backend):
    """Teacher-forced: in one pass over each sequence, and in decode steps."""
    margins, prefilled, decoded = np.ravel([case["margins"] for case in CASES]), [], []
    with llm.load(ORACLE["model"], device=backend, weights=weights) as model:
        for case in CASES:
            prompt, expected, own = case["prompt_ids"], case["generated_ids"], []
            prefilled += model.logits(prompt + expected[:-1])[-48:].argmax(1).tolist()
            while (done := len(own)) < 48:  # after each flip, go on from the oracle's token
                ids = model.generate(
                    prompt + expected[:done], max_tokens=48 - done, ignore_end=True
                ).ids
                flips = np.flatnonzero(np.not_equal(ids, expected[done:]))
                own += ids[: min(flips, default=48) + 1]
            decoded += own
    for tokens in prefilled, decoded:
        flipped = margins[np.not_equal(tokens, np.ravel(EXPECTED))]
        print(f"{192 - len(flipped)} of 192 agree; flips at margins {flipped}")
        assert len(flipped) <= 6
        assert flipped.max(initial=0) < 0.5
