"""Generates text with a language model from a Hugging Face checkpoint. Needs `ferrule[llm]`.

    from ferrule import llm

    model = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(model.generate("Why is the sky blue?").text)

docs/llm.md is the manual.
"""

from ferrule.errors import CheckpointError
from ferrule.llm._answers import Completion, Stream
from ferrule.llm._model import Model, Stats, load

__all__ = ["CheckpointError", "Completion", "Model", "Stats", "Stream", "load"]
