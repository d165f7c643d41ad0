"""Answers a file of prompts on Ray Data workers, each of which loads the model once.

    python ray_batch.py prompts.jsonl answers --workers 8 --gpus 1

Each line of the file is an object with a "prompt". The folder gets files of JSON Lines, in no
particular order, with each line's fields and its "answer". Ray starts a local cluster unless
RAY_ADDRESS names one, whose nodes then need ferrule[llm] and a shared path for the folder.
"""

import argparse
import json
import os

import ray

from ferrule import llm


class Answerer:
    """Ray makes one for each worker, and calls it with batches of rows."""

    def __init__(self, model: str, device: str, threads: int, max_tokens: int) -> None:
        # Ray reserves cores and does not confine a worker to them, so ferrule would use them all.
        os.environ["FERRULE_THREADS"] = str(threads)
        self.model, self.max_tokens = llm.load(model, device=device), max_tokens

    def __call__(self, batch: dict) -> dict:
        answers = self.model.generate_many(list(batch["prompt"]), max_tokens=self.max_tokens)
        return batch | {"answer": [done.text for done in answers]}


def parse(file: dict) -> list[dict]:
    """Ray's `read_json` would make a number of "007", and its `read_text` splits at U+2028."""
    return [json.loads(line) for line in file["bytes"].splitlines() if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompts", help="a file of JSON Lines")
    add("folder", help="where the answers go")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--workers", type=int, default=2)
    add("--threads", type=int, default=1, help="cores for each worker")
    add("--gpus", type=float, default=0, help="GPUs for each worker: 0, 1 or a fraction")
    add("--batch", type=int, default=256, help="prompts that a worker is given at a time")
    add("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    # The workers hold their cores while they live. Reading and writing reserve none, so they still
    # run on a cluster that the workers fill.
    light, device = {"num_cpus": 0}, "cuda" if args.gpus else "cpu"
    prompts = ray.data.read_binary_files(os.path.abspath(args.prompts), **light)
    prompts = prompts.flat_map(parse, **light)
    # A small file is one block, which would go to one worker.
    blocks = prompts.repartition(target_num_rows_per_block=args.batch).materialize()
    answers = blocks.map_batches(
        Answerer,
        fn_constructor_args=(args.model, device, args.threads, args.max_tokens),
        batch_size=args.batch,
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        num_cpus=args.threads,
        num_gpus=args.gpus,
    )
    answers.write_json(os.path.abspath(args.folder), ray_remote_args=light)


if __name__ == "__main__":
    main()
