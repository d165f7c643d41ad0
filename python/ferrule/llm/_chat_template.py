"""Finds a checkpoint's chat template, and renders a conversation with it as transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from ferrule.errors import BindError, CheckpointError
from ferrule.llm._files import Files, llm_extra, one_line, reading

if TYPE_CHECKING:
    import jinja2

_NAMED = "additional_chat_templates/"
_REASONING = "reasoning_content", "thinking", "reasoning"
_FIX = "correct the template, or give text as a raw prompt"


class ChatTemplate:
    """A checkpoint's templates. `config` is tokenizer_config.json. False if there is none."""

    def __init__(self, files: Files, config: dict[str, Any]) -> None:
        self._model = files.name
        self._what = f"the chat template of {files.name}"
        paths = {"default": "chat_template.jinja"} if files.has("chat_template.jinja") else {}
        for file in files.matching(f"{_NAMED}*.jinja"):
            paths[file.removeprefix(_NAMED).removesuffix(".jinja")] = file
        self._saved: Any
        if paths:
            self._saved = {name: files.text(file) for name, file in paths.items()}
        elif config.get("chat_template") is not None:
            self._saved = config["chat_template"]
        else:  # the file of transformers' processors, which its tokenizers do not read
            self._saved = files.json("chat_template.json").get("chat_template")

    def __bool__(self) -> bool:
        return self._saved is not None

    def render(self, messages: Sequence[Mapping[str, Any]], tokens: dict[str, str]) -> str:
        """The text up to the assistant's next turn. `tokens` has the special tokens by role."""
        checked = [_checked(number, message) for number, message in enumerate(messages, 1)]
        if not checked:
            raise BindError("the conversation is empty; give at least one message")
        if not self:
            raise CheckpointError(
                f"{self._model} has no chat template, which messages need; "
                "give the prompt as text, or use the model's instruction-tuned version"
            )
        template = self._compiled
        try:
            return template.render(
                tokens, messages=checked, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BindError(
                f"{self._what} refuses these messages: {one_line(error)}; "
                "change the messages, or give text as a raw prompt"
            ) from error

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        with reading(self._what, _FIX):
            source = self._saved
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}
            if isinstance(source, dict):
                if "default" not in source:
                    raise ValueError(f"none of the templates {sorted(source)} is named 'default'")
                source = source["default"]
            if not source.strip():
                raise ValueError("it is empty")
            return _compile(source)


def _checked(number: int, message: object) -> dict[str, Any]:
    """The message as a template gets it: no nulls, and any reasoning under both usual names."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise BindError(
            f'message {number} has no role; write it as {{"role": "user", "content": "..."}}'
        )
    fields = {name: value for name, value in message.items() if value is not None}
    content = fields.get("content", "" if "tool_calls" in fields else None)
    if not isinstance(content, str):
        found = "no content" if content is None else f"content of type {type(content).__name__}"
        raise BindError(f'message {number} has {found}; give its "content" as one string')
    if name := next((name for name in _REASONING if name in fields), None):
        return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields


def _compile(source: str) -> "jinja2.Template":
    with llm_extra():
        import jinja2.ext
        import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """The block `{% generation %}`, which only marks the assistant's text for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return jinja2.nodes.Scope(body, lineno=line)

    # A template comes with a download, so the template must not reach Python's objects.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from error


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this one escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
