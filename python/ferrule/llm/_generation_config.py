"""The settings with which a checkpoint asks to be decoded."""

import math
from typing import Any

from ferrule.errors import CheckpointError
from ferrule.llm._files import Files

# Settings with which transformers' greedy decoding gives other tokens, and their neutral values.
_NEUTRAL: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
_SAMPLING = "temperature", "top_k", "top_p", "min_p"


class GenerationConfig:
    """Reads generation_config.json, or else `settings`, which are those of config.json."""

    def __init__(self, files: Files, settings: dict[str, Any]) -> None:
        file = "generation_config.json"
        where = f"{file if files.has(file) else 'config.json'} of {files.name}"
        stated = files.json(file) if files.has(file) else settings
        given = {name: value for name, value in stated.items() if value is not None}

        for name, neutral in _NEUTRAL.items():
            if given.get(name, neutral) != neutral:
                raise CheckpointError(
                    f"{where} sets {name} to {given[name]!r:.60}, which changes the output and is "
                    "not supported; remove the setting, in a local copy for a model on the Hub"
                )
        for name in given.keys() & {*_SAMPLING, "repetition_penalty"}:
            if type(given[name]) not in (int, float) or not math.isfinite(given[name]):
                raise CheckpointError(
                    f"{name} is {given[name]!r:.60} in {where}; it must be a number, unquoted"
                )
        self.repetition_penalty = float(given.get("repetition_penalty", 1))
        if self.repetition_penalty <= 0:
            raise CheckpointError(
                f"repetition_penalty is {self.repetition_penalty} in {where}; "
                "it must be above 0, and 1 is no penalty"
            )
        self.sampling = {name: given[name] for name in _SAMPLING if name in given}
        if "top_k" in self.sampling:
            self.sampling["top_k"] = int(self.sampling["top_k"])
        self.end_tokens = _end_tokens(given, where)
        self.end_tokens |= _end_tokens(settings, f"config.json of {files.name}")


def _end_tokens(settings: dict[str, Any], where: str) -> frozenset[int]:
    value = settings.get("eos_token_id")
    ids = [id_ for id_ in (value if isinstance(value, list) else [value]) if id_ is not None]
    if any(type(id_) not in (int, float) or id_ % 1 for id_ in ids):
        raise CheckpointError(
            f"eos_token_id is {value!r:.60} in {where}; "
            "it must be a token's id or a list of ids, unquoted"
        )
    return frozenset(int(id_) for id_ in ids if id_ >= 0)
