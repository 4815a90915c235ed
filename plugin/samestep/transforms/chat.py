"""Turns conversations, and prompts with their completions, into token ids and labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.errors import ConfigError
from samestep.order.packing import Pack
from samestep.rows import Rows
from samestep.rows.labels import IGNORED_LABEL
from samestep.rows.spans import list_array
from samestep.sources import Stream
from samestep.transforms.answers import render_with_answers
from samestep.transforms.conversations import BESIDE, Completion, Conversation, Malformed, as_written, read_row
from samestep.transforms.encoders import Encoded, RustEncoder, Snapshot
from samestep.transforms.metadata import with_metadata
from samestep.transforms.templates import Templates, Unusable
from samestep.transforms.text import IDS
from samestep.transforms.transform import BadRow, Transform

TRAIN_ON = ("assistant", "last", "all")
IS_CHAT = "samestep.is_chat"
"""A column that tells packing to keep these rows whole, even if all of their tokens are trained on."""


def holds_chat(stream: Stream) -> bool:
    return any("chat_template" in identity for identity in stream.transforms)


class TokenizeChat(Transform):
    """With `pack`, other columns are dropped, and a row with nothing to train on is left to the packer."""

    def __init__(
        self, tokenizer: Snapshot, templates: Templates, columns: tuple[str, ...], train_on: str, pack: Pack | None
    ) -> None:
        if not isinstance(tokenizer.encoder, RustEncoder):
            raise ConfigError(
                f"The tokenizer {tokenizer.name!r} cannot tell which characters a token stands for, and loss masks "
                "need that. Use one that the `tokenizers` library backs."
            )
        if tokenizer.sanitizes:
            raise ConfigError(
                f"The tokenizer {tokenizer.name!r} sets sanitize_control_tokens, with which transformers gives no "
                "loss masks. Load or save it with sanitize_control_tokens=False."
            )
        self._encoder, self._templates = tokenizer.encoder, templates
        self._columns, self._train_on, self._pack = columns, train_on, pack

    def identity(self) -> dict[str, Any]:
        return {
            "tokenizer": self._encoder.digest,
            "chat_template": self._templates.digest,
            "columns": list(self._columns),
            "train_on": self._train_on,
            "cut_anywhere": bool(self._pack and self._pack.method == "concat"),
        }

    def apply(self, rows: Rows) -> Rows:
        found = [self._encode(number, row) for number, row in enumerate(as_written(rows, self._columns))]
        ids, lengths = np.concatenate([ids for ids, _ in found]), np.array([len(ids) for ids, _ in found])
        labels, first = np.full_like(ids, IGNORED_LABEL), 0
        for own, spans in found:
            for start, stop in spans:
                labels[first + start : first + stop] = own[start:stop]
            first += len(own)
        made = {IDS: list_array(ids, lengths), "labels": list_array(labels, lengths)}
        if self._pack:
            return pa.table(made | {IS_CHAT: np.ones(len(found), bool)})
        return with_metadata(made, rows, without=(*self._columns, *BESIDE))

    def _encode(self, number: int, row: Mapping[str, Any]) -> Encoded:
        """A row's ids, and the stretches of them that are trained on."""
        try:
            content = read_row(row, self._columns)
            ids, spans = self._completion(content) if isinstance(content, Completion) else self._conversation(content)
            if not (spans or self._pack):
                raise Malformed("has no message of the role 'assistant' to train on")
        except Malformed as error:
            raise BadRow(number, f"{error}. Repair such rows, or filter them out.", damaged=True) from None
        except UnicodeError as error:
            problem = f"has text that is not valid Unicode ({error}). Repair such rows, or filter them out."
            raise BadRow(number, problem, damaged=True) from None
        except Unusable as error:
            problem = (
                f"cannot be trained on with {self._templates.name}: {error}. Change the row, or name a template that "
                "fits as chat_template. In a template, {% generation %} tags can say where the answers are."
            )
            raise BadRow(number, problem, damaged=False) from None
        return ids, spans

    def _conversation(self, conversation: Conversation) -> Encoded:
        messages, arguments, prompt = conversation
        wanted = [n for n, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
        wanted = [number for number in wanted if number >= prompt][-1 if self._train_on == "last" else 0 :]
        template = self._templates.choose(arguments)
        if self._train_on == "all" and messages:
            (text,) = template.render(messages)
            spans = [(0, len(text))]
        elif wanted:
            text, spans = render_with_answers(template, messages, wanted)
        else:
            return np.zeros(1, np.int32), []  # The template may refuse such a row. The packer counts it as left out.
        text.encode()  # The tokenizers' own error does not say what is wrong.
        return self._encoder.encode_bare(text, spans)

    def _completion(self, pair: Completion) -> Encoded:
        """One document, with the start and end tokens that its text does not have already."""
        text = pair.prompt + pair.completion
        text.encode()
        ids, spans = self._encoder.encode_bare(text, [(len(pair.prompt), len(text))])
        before, after = self._encoder.frame
        before = [] if ids[: len(before)].tolist() == before else before
        after = [] if spans and ids[-len(after) :].tolist() == after else after
        start = 0 if self._train_on == "all" else len(before) + (spans[0][0] if spans else len(ids))
        ids = np.concatenate([before, ids, after]).astype(np.int32)
        return ids, [(start, len(ids))]
