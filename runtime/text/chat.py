"""Renders messages with a checkpoint's chat template, which is untrusted and so runs in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    # Jinja's own `tojson` escapes HTML and sorts keys, which is not what models were trained on.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    return environment.from_string(template, names)


def render(messages: Sequence[Mapping[str, Any]], tokenizer_config: Mapping[str, Any], name: str) -> str:
    """The prompt after which the assistant answers."""
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:
        raise ValueError(f"{name} is a conversation, but this checkpoint has no chat template; pass plain text")
    for message in messages:
        # A template would print a missing key as nothing.
        if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise ValueError(f"each message of {name} needs a 'role' and a 'content', got {message!r:.80}")
    special = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in tokenizer_config.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    try:
        return _compile(template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **special
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template failed on {name}: {error}") from error
