"""`tokenize`: finds out from a source's first rows whether it holds text, chat data or ids, and picks the transform."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from samestep.checks import suggest
from samestep.errors import ConfigError, SamestepError
from samestep.rows import Rows
from samestep.runtime.faults import is_damage, read_error, retrying
from samestep.runtime.seeding import seeded_call
from samestep.runtime.settings import Settings
from samestep.runtime.sharing import same_reads
from samestep.runtime.workers import in_one_worker
from samestep.sources import Piece, Stream, Visit
from samestep.transforms.chat import TRAIN_ON, TokenizeChat
from samestep.transforms.conversations import PAIR, as_written
from samestep.transforms.encoders import open_tokenizer
from samestep.transforms.templates import Templates
from samestep.transforms.text import IDS, KeepIds, TokenizeText
from samestep.transforms.transform import Transformed

_USUAL_COLUMNS = ("text",), (IDS,), ("messages",), ("conversations",), PAIR
_SEEN_UNITS = 8
_JSON_MESSAGES = re.compile(r'\s*\[\s*(?:\{\s*"|\]\s*\Z)')


def tokenize(
    data: Any,
    tokenizer: Any,
    *,
    column: str | None = None,
    train_on: str = "assistant",
    chat_template: str | os.PathLike[str] | None = None,
) -> "Tokenized":
    """`data` as a stream whose rows hold `input_ids` in place of the text or the conversation in `column`.

    `tokenizer` is a hub name, a folder or a loaded transformers tokenizer. Without `column`, the first of these is
    used: "text", "input_ids" as they are, "messages", "conversations", or "prompt" and "completion".

    The ids of a text are those of `tokenizer(text)`, followed by the end-of-document token unless the tokenizer adds
    it itself. Those of a conversation are `apply_chat_template`'s, and its `labels` hold what `train_on` names: all
    answers ("assistant"), the "last" one, or "all" tokens. `chat_template` is a Jinja text or file, or another
    tokenizer's name. Other columns stay if they hold single values.
    """
    if train_on not in TRAIN_ON:
        raise ConfigError(f"Unknown train_on {train_on!r}. {suggest(str(train_on), TRAIN_ON)}")
    return Tokenized(data, tokenizer, column, train_on, chat_template)


class Content(NamedTuple):
    """The columns that a source is trained on."""

    columns: tuple[str, ...]
    is_chat: bool


class Tokenized(Transformed):
    """A stream of documents or conversations as token ids. It is taken for text until its first rows have been seen."""

    def __init__(
        self,
        data: Any,
        tokenizer: Any,
        column: str | None,
        train_on: str,
        chat_template: Any,
        vocab_size: int | None = None,
    ) -> None:
        self._tokenizer = open_tokenizer(tokenizer)
        self._templates = Templates(self._tokenizer, chat_template)
        self._column, self._train_on = column, train_on
        self._vocab_size = vocab_size or self._tokenizer.encoder.vocab_size
        self._content: Content | None = None
        self._is_settled = False
        super().__init__(data, TokenizeText(self._tokenizer.encoder, column or "text"))

    def decode(self, ids: Any) -> str:
        """The text of a list, array or tensor of ids, with its special tokens."""
        return self._tokenizer.encoder.decode([int(each) for each in ids])

    def content(self, settings: Settings) -> Content | None:
        """None if the first rows have none of the columns, or are damaged. Reading them as text then says why."""
        if self._content is None:
            look = partial(seeded_call, 0, partial(_find_content, self._source, self._column, settings.read_retries))
            # User code that opens a file at first use must not run here and then share that file with forked workers.
            isolated = settings.num_workers and not self._source.pure
            with same_reads():
                self._content = in_one_worker(look, settings.timeout) if isolated else look()
        return self._content

    def for_loader(self, settings: Settings, name: str, round_rows: int) -> Stream:
        stream = super().for_loader(settings, name, round_rows)
        assert isinstance(stream, Tokenized)
        stream._settle(settings)
        return stream

    def visit(self, visit: Visit, mark: Any, *, size: int, pass_index: int) -> Iterator[Piece]:
        if not self._is_settled:
            self._settle(Settings())
        return super().visit(visit, mark, size=size, pass_index=pass_index)

    def _settle(self, settings: Settings) -> None:
        content = self.content(settings)
        if content and content.is_chat:
            self.transform = TokenizeChat(
                self._tokenizer, self._templates, content.columns, self._train_on, settings.pack
            )
        elif content and content.columns == (IDS,) and self._column is None:
            self.transform = KeepIds(self._vocab_size)
        self._use(self._source)._is_settled = True


def _find_content(source: Stream, column: str | None, retries: int) -> Content | None:
    choices = [(column,)] if column else _USUAL_COLUMNS
    # Units from all over the source, since empty and damaged files tend to lie together.
    for unit in range(0, source.units, -(-source.units // _SEEN_UNITS)):
        try:
            if content := _content_of(retrying(partial(source.leading_rows, unit), retries), choices):
                return content
        except Exception as error:
            if is_damage(error):
                continue  # The lane that reads this unit reports the damage, or skips it.
            if isinstance(error, SamestepError):
                raise
            raise read_error(source.unit_name(unit), error, "Remove the cause.") from None
    return None


def _content_of(rows: Rows, choices: Any) -> Content | None:
    if not len(rows):
        return None
    first = rows[0] if isinstance(rows, list) else dict.fromkeys(rows.column_names)
    columns = next((each for each in choices if not isinstance(first, Mapping) or set(each) <= first.keys()), None)
    if columns is None or columns == PAIR:
        return columns and Content(columns, is_chat=True)
    try:
        value = as_written(rows[:1], columns)[0][columns[0]]
    except UnicodeDecodeError:
        value = None
    if isinstance(value, list | tuple) and value:
        return Content(columns, isinstance(value[0], Mapping))
    # A first row with no value is damaged or empty, so the column's name has to decide.
    is_text = isinstance(value, str) and not _JSON_MESSAGES.match(value)
    return Content(columns, not is_text and columns[0] in ("messages", "conversations"))
