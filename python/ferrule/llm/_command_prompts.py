"""The file of `ferrule generate --prompts`: JSON Lines of {"prompt": ...} or {"messages": ...}."""

import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TextIO

import ferrule as fr

_FORM = 'each line must be {"prompt": "..."} or {"messages": [...]}'


class PromptsFile:
    """Gives (line number, prompt) for each line that is not blank, as often as it is iterated."""

    def __init__(self, name: str, text: TextIO) -> None:
        self._name, self._text = name, text

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        self._text.seek(0)
        for number, line in enumerate(self._text, 1):
            # Files that were joined with `cat` have a byte order mark at the start of each.
            if line := line.removeprefix("\ufeff").rstrip():
                with self.naming_line(number):
                    prompt = _parse(line)
                yield number, prompt

    def place(self, number: int) -> str:
        return f"{self._name}, line {number}"

    @contextmanager
    def naming_line(self, number: int) -> Iterator[None]:
        """Turns the refusal of a prompt into a `BindError` that says where the prompt is."""
        try:
            yield
        except (ValueError, TypeError) as error:
            raise fr.BindError(f"{self.place(number)}: {error}") from error


@contextmanager
def open_prompts(path: str) -> Iterator[PromptsFile]:
    """Opens a copy of `path`, so that a pipe can be read twice and what is checked is run."""
    with tempfile.TemporaryFile() as copy:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as source:
            shutil.copyfileobj(source, copy)
        # Bytes that are not UTF-8 get through, for `_parse` to refuse with their line's number.
        with io.TextIOWrapper(copy, "utf-8", "surrogateescape") as text:
            yield PromptsFile("standard input" if path == "-" else path, text)


def _parse(line: str) -> Any:
    try:
        line.encode()
        record = json.loads(line)
    except UnicodeEncodeError as error:
        raise ValueError(f"column {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno} ({error.msg}); {_FORM}") from None
    except RecursionError:
        raise ValueError(f"the JSON is nested too deeply; {_FORM}") from None
    if not isinstance(record, dict):
        raise ValueError(f"{line:.40} is not a JSON object; {_FORM}")

    # A table that was exported whole has null in the column that a row does not use.
    match record.get("prompt"), record.get("messages"):
        case str(text), None:
            return text
        case [_, *_] as ids, None if all(type(token) is int for token in ids):
            return ids
        case None, [dict(), *_] as messages:
            return messages
        case None, None:
            raise ValueError(f"no prompt among the fields {json.dumps([*record]):.80}; {_FORM}")
        case prompt, None:
            raise ValueError(f'"prompt" is {json.dumps(prompt):.40}; it must be text or token ids')
        case None, messages:
            raise ValueError(
                f'"messages" is {json.dumps(messages):.40}; '
                'it must be a list of {"role": ..., "content": ...}'
            )
    raise ValueError('it has both "prompt" and "messages"; keep one')
