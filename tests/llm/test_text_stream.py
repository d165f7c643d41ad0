"""Streamed text comes in whole characters, and ends before a stop string."""

import random

import pytest

from ferrule.llm._checkpoint import Checkpoint
from ferrule.llm._text_stream import TextStream
from llm.saved_models import KINDS, save_tokenizer, text_of

TEXT = "the\n海🙂 山川é  fox\ufffd𝄞."


@pytest.fixture(params=KINDS)
def folder(request, tmp_path):
    return save_tokenizer(tmp_path, request.param)


@pytest.fixture
def tokenizer(folder):
    return Checkpoint(folder).tokenizer


def pieces(tokenizer, ids, *stop):
    stream = TextStream(tokenizer, stop)
    return [*map(stream.add, ids), stream.finish()], stream.stopped


def test_a_cut_anywhere_keeps_the_whole_characters_before_it(tokenizer):
    ids = tokenizer.encode(TEXT)
    cuts = [text_of(tokenizer, ids[:count]) for count in range(len(ids) + 1)]
    assert all(TEXT.startswith(cut) for cut in cuts)
    assert cuts == sorted(cuts, key=len)
    assert {"the\n", "the\n海", "the\n海🙂", TEXT[:-1], TEXT} <= set(cuts)


def test_a_stray_byte_harms_no_character_beside_it(tokenizer):
    ids = tokenizer.encode("海")
    assert text_of(tokenizer, [*ids, ids[-1], *ids[-3:]]) == "海\ufffd海"


def test_ids_that_pad_the_models_vocabulary_have_no_text(tokenizer):
    assert text_of(tokenizer, [9999, *tokenizer.encode("the fox"), 9999]) == "the fox"


@pytest.mark.slow
def test_any_tokens_decode_as_in_transformers(transformers, folder, tokenizer):
    theirs, rng = transformers.AutoTokenizer.from_pretrained(folder), random.Random(0)
    # With byte fallback, transformers replaces a whole run of bytes if one of them is invalid.
    vocabulary = theirs.get_vocab()
    choices = sorted(i for t, i in vocabulary.items() if not "<0x80>" <= t <= "<0xFF>")
    choices += [1, 2, theirs.encode(" ")[-1]] * 40
    for _ in range(2000):
        ids = [*rng.choices(choices, k=rng.randrange(8)), vocabulary["."]]
        assert "".join(pieces(tokenizer, ids)[0]) == theirs.decode(ids, skip_special_tokens=True)


def test_any_part_of_the_text_stops_it(tokenizer):
    ids = tokenizer.encode(TEXT)
    for start in range(len(TEXT)):
        for end in range(start + 1, len(TEXT) + 1):
            given, stopped = pieces(tokenizer, ids, "absent", TEXT[start:end])
            assert stopped
            assert "".join(given) == TEXT.partition(TEXT[start:end])[0]


@pytest.mark.parametrize(
    ("text", "stop", "want", "stops"),
    [
        ("海海海🙂", ["海海🙂"], "海", True),
        ("the quick", ["ck", "ick"], "the qu", True),
        ("海🙂海", ["海海", "🙂海🙂"], "海🙂海", False),
    ],
)
def test_stop_strings_that_overlap(tokenizer, text, stop, want, stops):
    given, stopped = pieces(tokenizer, tokenizer.encode(text), *stop)
    assert ("".join(given), stopped) == (want, stops)


def test_only_what_may_begin_a_stop_string_is_held_back(tokenizer):
    given, _ = pieces(tokenizer, tokenizer.encode("🙂海🙂𝄞海"), "海海")
    assert [piece for piece in given if piece] == ["🙂", "海🙂", "𝄞", "海"]
    assert given[-1] == "海"
