"""Finds a chat template, and renders it in transformers' sandbox as `apply_chat_template` does."""

import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from samestep.errors import ConfigError
from samestep.transforms.conversations import Message
from samestep.transforms.encoders import Snapshot, open_tokenizer

DATE = datetime(2026, 1, 1)
"""What a template gets as the present time. With the real one, a run that resumes on another day has other tokens."""
_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Unusable(Exception):
    """The template fails on a conversation, or its answers cannot be found for certain. The text says why."""


class Template(NamedTuple):
    """A template, with all that it gets besides the messages."""

    text: str
    arguments: dict[str, Any]

    @property
    def has_tags(self) -> bool:
        return bool(_TAG.search(self.text))

    def render(self, *conversations: list[Message], prompting: bool = False) -> list[str]:
        """With `prompting`, each text ends in what makes the model answer."""
        return list(self._run(conversations, add_generation_prompt=prompting)[0])

    def tagged(self, messages: list[Message]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the stretches of it that are inside generation tags."""
        texts, spans = self._run([messages], return_assistant_tokens_mask=True)
        return texts[0], spans[0]

    def _run(self, conversations: Any, **options: bool) -> Any:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            return render_jinja_template(conversations, chat_template=self.text, **options, **self.arguments)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unusable(f"it raises {type(error).__name__}: {error!s:.300}") from None


class Templates:
    """A tokenizer's template, or the chosen one. Some tokenizers have a second one for conversations with tools."""

    def __init__(self, tokenizer: Snapshot, chosen: str | os.PathLike[str] | None) -> None:
        self.name, texts = _find(tokenizer, None if chosen is None else os.fspath(chosen))
        texts = {use: texts[use] for use in ("default", "tool_use") if use in texts}
        self._texts = {use: with_fixed_date(text) for use, text in texts.items()}
        special = tokenizer.special_tokens
        self._tokens = {name: special[name] for name in special if any(name in text for text in texts.values())}
        self.digest = xxhash.xxh3_64_hexdigest(json.dumps([texts, self._tokens], sort_keys=True).encode())

    def choose(self, arguments: dict[str, Any]) -> Template:
        text = ("tools" in arguments and self._texts.get("tool_use")) or self._texts.get("default")
        if not text:
            raise Unusable("there is none")
        return Template(text, self._tokens | arguments)


def _find(tokenizer: Snapshot, chosen: str | None) -> tuple[str, dict[str, str]]:
    """What to call the template in an error, and its texts."""
    if chosen is None:
        return f"the chat template of the tokenizer {tokenizer.name!r}", tokenizer.templates
    if "{{" in chosen or "{%" in chosen:
        return f"the chat template {chosen!r:.60}", {"default": chosen}
    name = f"the chat template {chosen!r}"
    if chosen in tokenizer.templates:
        return name, {"default": tokenizer.templates[chosen]}
    try:
        if Path(chosen).is_file() or chosen.endswith((".jinja", ".j2")):
            text = Path(chosen).read_text("utf-8-sig")
            texts = {"default": text} if "{{" in text and not chosen.endswith(".json") else {}
        else:
            texts = open_tokenizer(chosen).templates
    except (OSError, UnicodeError, ConfigError) as error:
        raise ConfigError(f"Cannot read {name}, as a Jinja file or as another tokenizer's: {error}") from None
    if not texts:
        raise ConfigError(f"{chosen!r} holds no chat template. Name a Jinja file, or a tokenizer that has a template.")
    return name, texts


def with_fixed_date(text: str) -> str:
    """The sandbox takes no function from outside, so a macro stands in for its clock."""
    if "strftime_now" not in text:
        return text
    codes = [f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"] + [f"%-{letter}" for letter in "dHIm"]
    filters = "".join(f"|replace({code!r}, {DATE.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + text
