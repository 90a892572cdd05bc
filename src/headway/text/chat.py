"""Conversations as tokens, by a checkpoint's chat template."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import tokenizers
from tokenizers import normalizers

from headway.errors import DataError, ModelError
from headway.text.tokenizer import Tokenizer

type Messages = list[dict[str, str]]

# For a base that has no template. A reply ends with the end token.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "developer": "system"}
_WEDGE = "\U0010fffd"  # a private character that keeps text from being read as a special token


def as_messages(value: Any) -> Messages:
    """From OpenAI's form or ShareGPT's. Raises `DataError` with the fault."""
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise DataError("it holds no list of messages")
    messages = []
    for number, item in enumerate(value, 1):
        fields = {str(k).lower(): v for k, v in item.items()} if isinstance(item, Mapping) else {}
        role, content = fields.get("role", fields.get("from")), fields.get("content")
        content = fields.get("value") if content is None else content
        if not isinstance(role, str) or not isinstance(content, str):
            raise DataError(f"message {number} needs text under 'role' and 'content'")
        role = _ROLES.get(role := role.strip().lower(), role)
        if role not in ("system", "user", "assistant", "tool"):
            raise DataError(
                f"message {number} is from {role[:20]!r}, not system, user or assistant"
            )
        if re.search("[\ud800-\udfff]", content):
            raise DataError(f"message {number} is not valid Unicode")
        messages.append({"role": role, "content": content})
    return messages


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        template = tokenizer.chat_template
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        if not template:
            raise ModelError(
                "This model has no chat template. Give it plain text, train it on chats, or use "
                "one such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        self._source = template
        self._names = {f"{role}_token": token for role, token in tokenizer.special.items()}

        # In this copy special tokens do count, as the template writes them, and wedges vanish.
        design = json.loads(tokenizer.core.to_str())
        special = [token for token in design["added_tokens"] if token["special"]]
        for token in special:
            token["normalized"] = False
        self._special_ids = {token["id"] for token in special}
        self._spelled = re.compile("|".join(re.escape(x["content"]) for x in special) or "(?!)")
        self._core = core = tokenizers.Tokenizer.from_str(json.dumps(design))
        steps = [normalizers.Replace(_WEDGE, ""), *filter(None, [core.normalizer])]
        core.normalizer = normalizers.Sequence(steps)

    def prompt(self, messages: Messages) -> list[int]:
        """Up to where the reply begins."""
        return self._core.encode(self._render(messages, True), add_special_tokens=False).ids

    def lessons(self, messages: Messages) -> list[tuple[list[int], list[bool]]]:
        """Token ids, and which belong to replies. One pair, if each turn adds to the last."""
        found: list[tuple[str, list[tuple[int, int]]]] = []
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                asked = self._render(messages[:turn], True)
                answered = self._render(messages[: turn + 1], False).rstrip()
                spans = found.pop()[1] if found and answered.startswith(found[-1][0]) else []
                shared = len(os.path.commonprefix([asked, answered]))  # noqa: RUF071
                found.append((answered, [*spans, (shared, len(answered))]))
        lessons = []
        for text, spans in found:
            encoded = self._core.encode(text, add_special_tokens=False)
            marks = [any(a < end <= b for a, b in spans) for _, end in encoded.offsets]
            lessons.append((encoded.ids, marks))
        return lessons

    def end_of_turn(self) -> int | None:
        """The special token that closes a reply."""
        turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        ((ids, marks),) = self.lessons(turns)
        closing = [i for i, mark in zip(ids, marks, strict=True) if mark and i in self._special_ids]
        return closing[-1] if closing else None

    def _render(self, messages: Messages, asking: bool) -> str:
        def as_text(content: str) -> str:
            return self._spelled.sub(lambda found: _WEDGE.join(found[0]), content)

        safe = [message | {"content": as_text(message["content"])} for message in messages]
        try:
            template = _compiled(self._source)
            return template.render(messages=safe, add_generation_prompt=asking, **self._names)
        except DataError:
            raise
        except Exception as error:  # a template can raise anything
            raise ModelError(f"The model's chat template failed: {error!s:.200}") from None


@lru_cache(maxsize=8)
def chat_for(tokenizer: Tokenizer) -> Chat:
    return Chat(tokenizer)


def _refuse(message: str) -> NoReturn:
    raise DataError(f"The model's chat template refuses this conversation: {message}")


@lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    """In a sandbox, with the settings and helpers that `transformers` gives templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **more: json.dumps(x, **{"ensure_ascii": False} | more)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    # Some templates mark replies with a tag that writes nothing.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    return sandbox.from_string(source)
