"""ferrule.llm's batching, cache, cancellation and failures, on a small random Llama."""

import gc
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule as fr
from common import hold, passes
from ferrule import llm
from ferrule.llm import _cache, _steps
from llm_models import VOCABULARY, eventually, llama_weights, prompt, save

PAGE_BYTES = 2 * 2 * 2 * 16 * 64 * 4  # layers, keys and values, heads, positions, head_dim, f32
POISON = VOCABULARY - 1  # its embedding is NaN, and the head never picks it


@pytest.fixture(scope="module")
def dev(backend):
    """One for all tests, so that each kernel is loaded once."""
    with fr.Device(backend) as device:
        yield device


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    weights = llama_weights()
    weights["model.embed_tokens.weight"][POISON] = np.nan
    weights["lm_head.weight"][POISON] = 0
    return save(tmp_path_factory.mktemp("llama"), weights)


@pytest.fixture
def load(dev, folder):
    """Loads models, and checks at the end that each holds no request and no page."""
    models = []

    def load(source=folder, **options):
        models.append(llm.load(source, device=dev, precision="exact", **options))
        return models[-1]

    yield load
    for model in models:
        with model:
            stats = model.stats()
            assert (stats.running, stats.waiting, stats.bytes_in_use) == (0, 0, 0)


@pytest.fixture(scope="module")
def assert_greedy(dev, folder):
    """Checks an answer against one pass over the whole sequence, in a model of its own."""

    def check(answer, count):
        logits = model.logits(answer.prompt_ids + answer.ids[:-1])[len(answer.prompt_ids) - 1 :]
        assert len(answer.ids) == count
        assert (logits.max(1) - logits[np.arange(count), answer.ids]).max() < 1e-4

    with llm.load(folder, device=dev, precision="exact") as model:
        yield check


def test_an_answer_and_its_figures(load, assert_greedy):
    answer = load().generate(np.array(prompt(5)), max_tokens=6)
    assert_greedy(answer, 6)
    assert (answer.prompt_ids, answer.finish_reason, answer.text) == (prompt(5), "length", "")
    assert min(answer.prefill_tokens_per_s, answer.decode_tokens_per_s) > 0
    assert {type(token) for token in answer.prompt_ids + answer.ids} == {int}


def test_requests_join_and_leave_a_batch(load, assert_greedy):
    model, cases = load(max_batch=5), [(1 + 7 * i % 23, 1 + 5 * i % 13) for i in range(14)]
    streams = [model.stream(prompt(length), max_tokens=count) for length, count in cases]
    for stream, (_, count) in zip(streams, cases, strict=True):
        assert_greedy(stream.result(), count)


def test_threads_share_a_model(load, assert_greedy):
    model = load()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda n: model.generate(prompt(n), max_tokens=n), range(1, 11)))
    for count, answer in enumerate(answers, 1):
        assert answer.prompt_ids == prompt(count)
        assert_greedy(answer, count)


@pytest.mark.slow
def test_a_batch_beyond_the_largest_bucket(load, assert_greedy):
    prompts = [prompt(1 + i % 3, i) for i in range(70)]
    answers = load(max_batch=70).generate_many(prompts, max_tokens=3)
    assert [answer.prompt_ids for answer in answers] == prompts
    for answer in answers[::3]:
        assert_greedy(answer, 3)


def test_only_needed_steps_are_queued_and_steady_ones_upload_nothing(load, monkeypatch):
    model, calls = load(), []
    steps = model._worker.engine.steps
    decode, upload = steps.decode, steps.rows.upload
    monkeypatch.setattr(steps, "decode", lambda pick: calls.append(pick.rows) or decode(pick))
    monkeypatch.setattr(steps.rows, "upload", lambda rows: calls.append("upload") or upload(rows))
    model.generate(prompt(3), max_tokens=1)
    assert calls == ["upload"]
    calls.clear()
    model.generate_many([prompt(3), prompt(4)], max_tokens=30)
    assert calls == ["upload", "upload", *[2] * 29]


def test_a_decode_step_is_one_chain(load, dev):
    tape = load()._worker.engine.steps._tapes[_steps.Steps._record_decode, _steps.Pick(1)]
    # On the CPU, each layer's attention checks its positions in a dispatch that nothing waits for.
    checks = 2 if dev.backend == "cpu" else 0
    assert tape.barriers() == len(tape) - checks - 1


@pytest.mark.parametrize(("fixed_rows", "tapes"), [(1, 0), (64, 2 * 5)])
def test_kinds_of_sampling_share_a_counts_tapes(load, dev, monkeypatch, fixed_rows, tapes):
    """Both ways to give a step its count of rows, on every backend."""
    tuning = _steps.TUNINGS[dev.backend]._replace(fixed_rows=fixed_rows)
    monkeypatch.setitem(_steps.TUNINGS, dev.backend, tuning)
    model, prompts = load(), [prompt(3, seed) for seed in range(7)]
    heat, penalty = {"temperature": 1.0, "seed": 5}, {"repetition_penalty": 1.5}
    kinds = [{"max_tokens": 3} | kind for kind in ({}, heat, penalty, heat | penalty)]
    alone = [[model.generate(ids, **kind).ids for ids in prompts] for kind in kinds]
    totals = []
    for count in range(2, 8):
        for kind, expected in zip(kinds, alone, strict=True):
            answers = model.generate_many(prompts[:count], **kind)
            assert [answer.ids for answer in answers] == expected[:count]
        totals.append(len(model._worker.engine.steps._tapes))
    assert totals[-1] - totals[0] == tapes


def test_an_end_token_stops_its_own_row(load, tmp_path, assert_greedy):
    prompts = [prompt(n) for n in (4, 9, 6)]
    free = [answer.ids for answer in load().generate_many(prompts, max_tokens=12)]
    ends = [free[0][0], free[1][4]]
    model = load(save(tmp_path, eos_token_id=ends))
    for answer, ids in zip(model.generate_many(prompts, max_tokens=12), free, strict=True):
        count = next((i + 1 for i, token in enumerate(ids) if token in ends), None)
        assert (answer.ids, answer.finish_reason) == (ids[:count], "stop" if count else "length")
    assert model.generate(prompts[0], max_tokens=1).finish_reason == "stop"
    assert model.generate(prompts[1], max_tokens=12, ignore_end=True).ids == free[1]


def test_long_prompts_go_in_chunks_between_decode_steps(load, assert_greedy, monkeypatch, dev):
    tuning = _steps.TUNINGS[dev.backend]
    monkeypatch.setitem(_steps.TUNINGS, dev.backend, tuning._replace(chunks=tuning.chunks[:1]))
    model, chunk = load(), tuning.chunks[0]
    release = hold(dev)
    short = model.stream(prompt(3), max_tokens=9)
    long = [model.stream(prompt(n), max_tokens=2) for n in (9 * chunk + 5, chunk)]
    release()
    for stream in long:
        assert_greedy(stream.result(), 2)
    assert_greedy(short.result(), 9)
    assert short._request.ended < long[0]._request.first_token


def test_a_new_length_and_a_larger_cache_compile_nothing(
    backend, folder, assert_greedy, monkeypatch
):
    monkeypatch.setattr(_cache, "_LEAST_GROWTH", 0)
    with llm.load(folder, device=backend, precision="exact") as model:
        before, size = model.device.stats(), model.stats().bytes_allocated
        for length, count in (1, 2), (33, 3), (70, 1), (90, 90), (530, 2):
            answer = model.generate(prompt(530)[:length], max_tokens=count)
            assert_greedy(answer, count)
        assert answer.cached_tokens == 80  # which were copied when the cache grew
        after = model.device.stats()
        assert (after.compiles, after.cache_hits) == (before.compiles, before.cache_hits)
        assert size < 11 * PAGE_BYTES < 33 * PAGE_BYTES < model.stats().bytes_allocated


def test_requests_wait_in_order_for_room_in_the_cache(load, dev, assert_greedy):
    model, cases = load(cache_bytes=5 * PAGE_BYTES), [(20, 10), (20, 9), (30, 8), (2, 1)]
    release = hold(dev)
    streams = [model.stream(prompt(n, count), max_tokens=count) for n, count in cases]
    release()
    for stream, (_, count) in zip(streams, cases, strict=True):
        assert_greedy(stream.result(), count)
    first, second, third, fourth = (stream._request for stream in streams)
    assert first.started < second.started < min(first.ended, second.ended) < third.started
    assert third.started < fourth.started  # although there was room for the fourth all along
    assert model.stats().bytes_allocated == model.stats().bytes_budget == 5 * PAGE_BYTES


def test_a_request_that_can_never_fit_is_refused(load):
    model = load(cache_bytes=2 * PAGE_BYTES + 1)
    with pytest.raises(ValueError, match="30 tokens and max_tokens is 3, but the cache holds 32"):
        model.generate(prompt(30), max_tokens=3)
    assert len(model.generate(prompt(30)).ids) == 2  # the default is what fits


def test_a_chat_reuses_its_earlier_turns(load, assert_greedy):
    model = load()
    first = model.generate(prompt(28), max_tokens=5)  # 32 positions were fed
    assert (first.cached_tokens, model.stats().bytes_retained) == (0, 2 * PAGE_BYTES)
    history = first.prompt_ids + first.ids
    changed = [*history[:20], history[20] ^ 1, *history[21:]]
    moved = history[16:32] + history[:16] + [1]  # the same pages' tokens, after another prefix
    prompts = [history + prompt(9), history + prompt(4), history[:32], changed, moved]
    answers = model.generate_many(prompts, max_tokens=8)
    assert [answer.cached_tokens for answer in answers] == [32, 32, 16, 16, 0]
    for answer in answers:
        assert_greedy(answer, 8)


def test_the_prefix_that_was_used_longest_ago_is_evicted(load, assert_greedy):
    model = load(cache_bytes=5 * PAGE_BYTES)
    answers = [model.generate(prompt(33, seed), max_tokens=2) for seed in (0, 1, 0, 2, 0, 1)]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 32, 0, 32, 0]
    for answer in answers:
        assert_greedy(answer, 2)


def test_retained_pages_make_the_cache_grow_only_so_far(load, monkeypatch):
    monkeypatch.setattr(_cache, "_LEAST_GROWTH", 0)
    monkeypatch.setattr(_cache, "_RETENTION", 1 / 4)  # ten pages
    model, sizes = load(), []
    for seed in 0, 1, 2, 3:
        model.generate(prompt(33, seed), max_tokens=1)
    assert model.generate(prompt(33, 0), max_tokens=1).cached_tokens == 32
    for seed in range(4, 12):
        model.generate(prompt(33, seed), max_tokens=1)
        sizes.append(model.stats().bytes_allocated)
    assert sizes[2] == sizes[-1] < 20 * PAGE_BYTES


@pytest.mark.parametrize("filters", [{}, {"top_k": 20, "top_p": 0.9, "min_p": 0.01}], ids=len)
def test_a_seed_draws_the_same_tokens_alone_and_in_a_batch(load, assert_greedy, filters):
    model, options = load(), {"max_tokens": 12, "temperature": 1.5, **filters}
    alone = model.generate(prompt(6), seed=2**64 - 1, **options).ids
    greedy = model.stream(prompt(9), max_tokens=14)
    streams = [model.stream(prompt(6), seed=s, **options) for s in (1, 2**64 - 1, 2, 3)]
    drawn = [stream.result().ids for stream in streams]
    assert drawn[1] == alone
    assert len(set(map(tuple, drawn))) == 4
    assert_greedy(greedy.result(), 14)


def test_a_draws_counter_is_the_position_of_its_token(load, dev):
    model, tokens = load(), dev.zeros(12, fr.i32)
    answer = model.generate(prompt(6), max_tokens=6, temperature=1.5, seed=1)
    logits = dev.tensor(model.logits(answer.prompt_ids + answer.ids[:-1])[5:])
    with dev.command_buffer() as cb:
        fr.ops.sample(cb, logits, tokens, 6, temperature=1.5, seed=1)
    assert answer.ids == tokens[6:].tolist()


def test_a_stream_ends_for_each_thread_that_reads_it(load):
    model = load()
    stream = model.stream(prompt(6), max_tokens=200)
    with ThreadPoolExecutor(2) as pool:
        assert [job.result(60) for job in [pool.submit(list, stream) for _ in "ab"]] == [[], []]
    stream.result().ids.clear()
    assert len(stream.result().ids) == 200


def test_each_request_without_a_seed_gets_a_new_one(load, tmp_path):
    model = load(save(tmp_path))  # in which no draw can be POISON
    one, other = model.generate_many([prompt(6)] * 2, max_tokens=24, temperature=5.0)
    assert one.ids != other.ids


@pytest.mark.parametrize("only_the_best", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
def test_each_filter_applies(load, assert_greedy, only_the_best):
    assert_greedy(load().generate(prompt(6), max_tokens=6, temperature=9, **only_the_best), 6)


def test_the_checkpoints_sampling_applies_only_when_asked_for(load, tmp_path, assert_greedy):
    settings = {"temperature": 5.0, "top_k": 50}
    (save(tmp_path) / "generation_config.json").write_text(json.dumps(settings | {"do_sample": 1}))
    model = load(tmp_path)
    assert_greedy(plain := model.generate(prompt(6), max_tokens=6), 6)
    assert model.sampling == settings
    assert model.generate(prompt(6), max_tokens=6, seed=0, **model.sampling).ids != plain.ids


def test_closing_or_dropping_a_stream_cancels_only_its_request(load, dev, assert_greedy):
    model = load(max_batch=3)
    release = hold(dev)
    closed, dropped, kept, waiting = (
        model.stream(prompt(9), max_tokens=n) for n in (600, 600, 9, 9)
    )
    eventually(lambda: model.stats().running)
    request = dropped._request
    del dropped
    closed.close()
    waiting.close()
    release()
    assert_greedy(kept.result(), 9)
    assert (closed.result().finish_reason, request.outcome) == ("cancelled", "cancelled")
    assert (waiting.result().ids, list(closed)) == ([], [])
    assert len(closed.result().ids) < 9


def test_nan_logits_fail_one_request_and_leave_nothing_behind(load, assert_greedy):
    model, bad = load(cache_bytes=8 * PAGE_BYTES), [*prompt(20), POISON, *prompt(20)]
    streams = [model.stream(ids, max_tokens=9) for ids in (prompt(5), bad, prompt(6))]
    for read in streams[1].result, lambda: list(streams[1]):
        with pytest.raises(llm.CheckpointError, match="NaN or infinite logits after 41 tokens"):
            read()
    for stream in streams[::2]:
        assert_greedy(stream.result(), 9)
    assert model.stats().bytes_retained == 0
    for answer in model.generate_many([prompt(3, seed) for seed in range(8)], max_tokens=5):
        assert_greedy(answer, 5)  # some of these have pages with NaN beyond their positions
    with pytest.raises(llm.CheckpointError, match=r"^prompts\[1\]: .*NaN"):
        model.generate_many([prompt(5), bad], max_tokens=2)


def test_a_request_that_fails_midway_retains_no_page(load, tmp_path):
    ids, weights = load().generate(prompt(17), max_tokens=9).ids, llama_weights()
    fresh = next(token for token in ids[1:] if token not in [*prompt(17), ids[0]])
    weights["model.embed_tokens.weight"][fresh] = np.nan
    weights["lm_head.weight"][POISON] = 0
    model = load(save(tmp_path, weights))
    with pytest.raises(llm.CheckpointError, match=f"after {18 + ids.index(fresh)} tokens"):
        model.generate(prompt(17), max_tokens=12)
    assert model.stats().bytes_retained == 0


@pytest.mark.parametrize("allocations", [1, 2, 3])
def test_a_cache_that_cannot_grow_fails_only_the_request_that_needs_it(
    load, assert_greedy, monkeypatch, allocations
):
    monkeypatch.setattr(_cache, "_LEAST_GROWTH", 0)
    model, allocate, calls = load(), _cache.Cache._allocate, []

    def runs_out_halfway(cache, pages):
        calls.append(pages)
        if len(calls) > allocations:
            raise fr.OutOfMemoryError("no room")
        return allocate(cache, pages)

    with monkeypatch.context() as patch:
        patch.setattr(_cache.Cache, "_allocate", runs_out_halfway)
        small, large = (model.stream(prompt(n), max_tokens=12) for n in (4, 200))
        with pytest.raises(fr.OutOfMemoryError, match=r"cache_bytes.*no room"):
            large.result()
        assert_greedy(small.result(), 12)
    assert_greedy(model.generate(prompt(200), max_tokens=2), 2)


def test_an_error_on_the_device_reaches_the_running_requests_and_no_later_one(
    load, assert_greedy, monkeypatch
):
    model = load()
    with monkeypatch.context() as patch:
        patch.setattr(model, "_check_ids", np.int32)
        with pytest.raises(fr.KernelError):
            model.generate([VOCABULARY] * 520, max_tokens=9)  # several passes may fail
    assert_greedy(model.generate(prompt(20), max_tokens=5), 5)


def test_ctrl_c_cancels_only_the_callers_requests(load, dev, assert_greedy):
    model = load()
    release = hold(dev)
    other = model.stream(prompt(5), max_tokens=9)

    def interrupt():
        eventually(lambda: model.stats().running + model.stats().waiting >= 3)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, interrupt).start()
            model.generate_many([prompt(3), prompt(4)], max_tokens=600)
    finally:
        signal.signal(signal.SIGINT, previous)
        release()
    assert_greedy(other.result(), 9)
    assert model.stats().running == 0


def test_memory_stays_flat(load, dev):
    model = load(max_batch=3)

    def memory_after_a_round(seed):
        model.generate_many([prompt(n, seed) for n in (3, 17, 9, 20)], max_tokens=4)
        dev.synchronize()
        return dev.stats().bytes_in_use, model.stats().bytes_allocated

    gc.collect()
    assert len({memory_after_a_round(seed) for seed in range(6)}) == 1


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_a_model_that_is_closed_or_dropped_frees_its_memory_and_its_thread(dev, folder, closes):
    def workers():
        return {thread for thread in threading.enumerate() if thread.name == "ferrule.llm"}

    gc.collect()
    before, others = dev.stats().bytes_in_use, workers()
    model = llm.load(folder, device=dev, precision="exact")
    model.generate(prompt(3), max_tokens=2)
    assert dev.stats().bytes_in_use > before
    if closes:
        model.close()
    else:
        del model
    dev.synchronize()
    assert (dev.stats().bytes_in_use, workers() - others) == (before, set())


def test_closing_a_model_fails_its_requests(dev, folder):
    with llm.load(folder, device=dev, precision="exact", max_batch=1) as model:
        release = hold(dev)
        streams = [model.stream(prompt(3), max_tokens=600) for _ in range(2)]
        threading.Timer(0.2, release).start()
    for call in streams[0].result, streams[1].result, model.stats, lambda: model.generate([1]):
        with pytest.raises(fr.StateError, match="the model is closed"):
            call()


def test_an_idle_worker_ends_and_the_next_request_starts_another(load, assert_greedy):
    model = load()
    model.generate(prompt(3), max_tokens=1)
    eventually(lambda: model._worker._thread is None)
    assert_greedy(model.generate(prompt(3), max_tokens=2), 2)


@pytest.mark.slow
def test_a_process_exits_cleanly_with_requests_running(backend, folder):
    source = f"""
        from ferrule import llm
        model = llm.load({str(folder)!r}, precision="exact", max_batch=1)
        streams = [model.stream([1], max_tokens=600) for _ in range(5000)]
        while not model.stats().running:
            time.sleep(0.01)
        print(model.stats().waiting > 0)
    """
    assert passes(backend, source) == "True\n"
