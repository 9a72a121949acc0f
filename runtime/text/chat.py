"""Checks a conversation, and has transformers render it. The checkpoint's template runs in Jinja's sandbox."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...decoding.vocabulary import Vocabulary
from .joins import Prompt
from .limits import check_text

Message = Mapping[str, Any]
# The arguments of `apply_chat_template` that shape the text. Its others shape arrays.
_RENDERING = ("documents", "chat_template", "add_generation_prompt", "continue_final_message")


def is_conversation(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)


def _with_plain_content(message: Any) -> Message:
    """The message with one text as its content, which a template cannot print as Python."""
    if not isinstance(message, Mapping) or "role" not in message:
        raise ValueError(f"has a message that needs a 'role' and a 'content': {message!r:.80}")
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise ValueError(f"has a message that needs a 'role' and a 'content': {message!r:.80}")
    if isinstance(content, str | None):
        return message
    parts = content if isinstance(content, list | tuple) else [None]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f"has content that is neither a text nor a list of text parts: {content!r:.80}")
    return {**message, "content": "".join(part["text"] for part in parts)}


def _arguments(tokenizer: Any, last: Message, tools: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `apply_chat_template`. One that the template never reads would be dropped in silence."""
    if not getattr(tokenizer, "chat_template", None) and "chat_template" not in given:
        raise ValueError("is a conversation, but this checkpoint has no chat template; pass plain text")
    if taken := given.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys() - set(_RENDERING):
        raise ValueError(f"cannot take {min(taken)!r} from chat_template_kwargs, which is for the template's variables")
    arguments = {**given, "tools": tools} if tools else dict(given)
    template = tokenizer.get_chat_template(given.get("chat_template"), tools)
    for name in arguments.keys() - set(_RENDERING[1:]):
        if not re.search(rf"\b{re.escape(name)}\b", template):
            raise ValueError(f"has a chat template that never reads {name!r}; leave it out")
    opened = last["role"] == "assistant" and not last.get("tool_calls") and not given.get("add_generation_prompt")
    continues = given.get("continue_final_message", opened)
    return {"continue_final_message": continues, "add_generation_prompt": not continues} | arguments


def _apply(tokenizer: Any, messages: Sequence[Message], arguments: Mapping[str, Any], tokenize: bool = False) -> Any:
    try:
        conversation = [dict(message) for message in messages]
        return tokenizer.apply_chat_template(conversation, tokenize=tokenize, return_dict=False, **arguments)
    except Exception as error:  # A template can raise whatever Python can.
        cause = " ".join(str(error).split())
        raise ValueError(f"fails in the chat template ({cause:.200}); mend the messages, or pass plain text") from error


def _reads_parts(tokenizer: Any, messages: Sequence[Message], arguments: Mapping[str, Any]) -> bool:
    """Whether the template takes content as a list of parts. One that does not fails, or prints the list."""
    lists = [list(message["content"]) for message in messages if isinstance(message.get("content"), list | tuple)]
    if not lists:
        return False
    try:
        text = _apply(tokenizer, messages, arguments)
    except ValueError:
        return False
    shows_texts = all(part["text"].strip() in text for parts in lists for part in parts)
    return shows_texts and not any(repr(parts) in text for parts in lists)


def render(
    vocabulary: Vocabulary,
    messages: Sequence[Message],
    tools: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Prompt:
    """The prompt after which the assistant answers or, if the last message is its own, goes on.

    Errors have no subject, which the caller supplies.
    """
    tokenizer = vocabulary.tokenizer
    plain = [_with_plain_content(message) for message in messages]
    arguments = _arguments(tokenizer, plain[-1], tools, chat_template_kwargs or {})
    messages = messages if _reads_parts(tokenizer, messages, arguments) else plain
    text = _apply(tokenizer, messages, arguments)
    check_text(text)
    if getattr(tokenizer, "sanitize_control_tokens", False):
        # Such a tokenizer reads a special token's spelling in a message as plain text, which the text cannot show.
        return Prompt(_apply(tokenizer, messages, arguments, tokenize=True))
    # The template writes the special tokens itself.
    return Prompt(vocabulary.encode([text])[0], text)
