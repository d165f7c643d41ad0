"""Turns prompts into the ids that transformers gives them, and ids into text."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ferrule.errors import BindError, CheckpointError
from ferrule.llm._chat_template import ChatTemplate
from ferrule.llm._files import Files, llm_extra, reading
from ferrule.llm._special_tokens import SpecialTokens
from ferrule.llm._tokenizer_classes import DEFAULT_TOKENS, choose_class, rebuild

_FILE = "tokenizer.json"
_OTHER_FORMATS = "tokenizer.model", "tekken.json", "vocab.json"
_PIECE_CHARACTERS = 1 << 16  # how much of a long prompt is counted at a time
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLED_BYTES = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """A checkpoint's tokenizer and chat template. `settings` is config.json.

    Any number of threads may use one tokenizer.

    Attributes:
        end_tokens: The id of the tokenizer's eos_token, if there is one.
    """

    def __init__(self, files: Files, settings: dict[str, Any]) -> None:
        self._files = files
        self._vocab_size = settings.get("vocab_size")
        self._library: Any = None
        self._bytes: dict[tuple[int, bool], bytes | None] = {}
        self.end_tokens: frozenset[int] = frozenset()
        if files.has(_FILE):
            config = files.json("tokenizer_config.json")
            self._template = ChatTemplate(files, config)
            with reading(f"the tokenizer of {files.name}", "correct or download its files again"):
                self._load(settings, config)

    def encode(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        raw: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """The ids of a conversation, or of text as a user's turn.

        Text skips the chat template if `raw` is true or the model has no template. A prompt far
        beyond `limit` tokens is refused without being encoded whole; the exact check of the length
        is the caller's. A bad prompt is a `BindError`.
        """
        if self._library is None:
            raise self._missing()
        if isinstance(prompt, str) and (raw or not self._template):
            text, framed = prompt, False
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if limit is not None and len(messages) > limit:
                raise _too_long(f"{len(messages):,} messages", limit)
            text, framed = self._template.render(messages, self._named), True
            self._refuse_control_tokens(messages)
        if limit is not None and len(text) > _PIECE_CHARACTERS:
            self._refuse_far_beyond(text, limit)
        ids = self._ids(text, add_special_tokens=not framed)
        if isinstance(self._vocab_size, int) and (top := max(ids, default=0)) >= self._vocab_size:
            raise CheckpointError(
                f"the tokenizer of {self._files.name} gives {self._library.id_to_token(top)!r} the "
                f"id {top}, and vocab_size is {self._vocab_size}; use the model's own tokenizer"
            )
        return ids

    def token_bytes(self, token: int, first: bool) -> bytes | None:
        """The UTF-8 that a token adds to a text, or None for a special or unknown token.

        SentencePiece's decoders drop the space before the `first` token of a text.
        """
        if (token, first) not in self._bytes:
            self._bytes[token, first] = self._decode_token(token, first)
        return self._bytes[token, first]

    def _load(self, settings: dict[str, Any], config: dict[str, Any]) -> None:
        with llm_extra():
            import tokenizers

        definition = self._files.json(_FILE)
        name = choose_class(settings, config, definition)
        defaults = DEFAULT_TOKENS[name] if name else {}
        if padding := definition.get("padding"):
            defaults = {"pad_token": padding["pad_token"]} | defaults
        special = SpecialTokens(self._files, config, definition["added_tokens"], defaults)
        self._named = {role: token["content"] for role, token in special.named.items()}
        if name:
            definition = rebuild(name, definition, config, self._named.get("unk_token"))
        # transformers applies neither of these saved settings to a prompt.
        definition |= {"truncation": None, "padding": None}

        added = special.to_add(definition["added_tokens"])
        if name == "Qwen2":  # this class resets the flags of its special tokens
            every = *special.named.values(), *special.extra
            added += [{"content": token["content"], "special": True} for token in every]
        library: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
        library.add_tokens([tokenizers.AddedToken(**token) for token in added])
        split = bool(config.get("split_special_tokens"))
        if hasattr(library, "compile"):  # tokenizers 1.0; transformers still installs 0.x
            with reading(f"the tokenizer of {self._files.name}", "try pip install 'tokenizers<1'"):
                library = library.compile()
            self._encode = partial(library.encode, encode_special_tokens=split)
            tokens = library.added_tokens
        else:
            library.encode_special_tokens = split
            self._encode = library.encode
            tokens = library.get_added_tokens_decoder()

        self._library = library
        self._control: list[str] = []
        if config.get("sanitize_control_tokens"):
            self._control = [token.content for token in tokens.values() if token.special]
            self._control += config.get("chat_control_tokens") or ()
        if end := self._named.get("eos_token"):
            self.end_tokens = frozenset([library.token_to_id(end)])

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BindError(
                f"the prompt has the lone surrogate {text[error.start]!r}, which is half of a "
                "character or a byte of another encoding; give the prompt as valid UTF-8"
            ) from None
        with reading(f"the tokenizer of {self._files.name}"):
            ids: list[int] = self._encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def _refuse_far_beyond(self, text: str, limit: int) -> None:
        """Counts piece by piece, so that the time depends on `limit` and not on the text."""
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self._ids(piece, add_special_tokens=False))
            if count > 2 * limit:  # a cut between pieces adds only a few tokens to the count
                raise _too_long(f"{len(text):,} characters", limit)

    def _refuse_control_tokens(self, messages: Sequence[Mapping[str, Any]]) -> None:
        for token in self._control:
            if any(token in (message.get("content") or "") for message in messages):
                raise BindError(
                    f"a message has the control token {token!r}, and {self._files.name} sets "
                    "sanitize_control_tokens, which is not supported; remove the token"
                )

    def _decode_token(self, token: int, first: bool) -> bytes | None:
        spelling = self._library and self._library.id_to_token(token)
        if spelling is None:
            return None
        alone: str = self._library.decode([token], skip_special_tokens=True)
        if alone != self._library.decode([token], skip_special_tokens=False):
            return None
        if "\ufffd" not in alone or "\ufffd" in spelling:
            # The second of two tokens is decoded as it is anywhere inside a text.
            text = alone if first else self._library.decode([token, token])[len(alone) :]
            return text.encode()
        # The token has a part of a character, whose bytes the library does not give.
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return str(spelling).translate(_SPELLED_BYTES).encode("latin-1")

    def _missing(self) -> CheckpointError:
        if other := next(filter(self._files.has, _OTHER_FORMATS), None):
            return self._files.lacks(
                _FILE,
                f"convert its {other} with transformers, as "
                "AutoTokenizer.from_pretrained(model).save_pretrained(folder)",
            )
        return self._files.lacks(_FILE, "add the tokenizer's files, or give the prompt as ids")


def _too_long(size: str, limit: int) -> BindError:
    return BindError(
        f"the prompt has {size}, which is more than the limit of {limit:,} tokens; shorten it"
    )
