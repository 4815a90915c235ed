"""Finds the assistant's turns in a rendered conversation, on templates that do not say where they are.

The conversation is rendered once more with a private mark at the edges of each message's text. If the two renderings
agree without the marks, the marks show where the messages are, whatever their text imitates. An answer then starts
after what the template writes to prompt for one, and ends with what it writes to close one.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from samestep.rows.strings import common_start
from samestep.transforms.conversations import Message
from samestep.transforms.encoders import Span
from samestep.transforms.templates import Template, Unusable

_SIGNS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode sets these aside for a program's own use.
_TAG = r"(?:<[^<>]+>|\[[^\[\]]+\])"
_FIRST_TAG, _LAST_TAG = re.compile(rf"\s*{_TAG}\n*"), re.compile(rf"({_TAG})\s*\Z")
_as_json = json.JSONEncoder(default=str).encode
_SPACE = re.compile(r"\s*")
_OPEN_TAG = re.compile(r"(?:<[^<>]*|\[[^\[\]]*)\Z")
_PREFILL = re.compile(r"(?:<[^<>]*(?:think|channel|RESPONSE)[^<>]*>\w*\s*)+\Z")
"""Some prompts go on to open the reasoning, or to close it. A finished turn need not begin that way."""


class _Layout(NamedTuple):
    """What a template writes around a plain answer to a user."""

    lead: str
    """From the end of the user's text to where the model starts."""
    header: str
    """The part of the lead that belongs to the assistant's turn."""
    prompt: str
    """The header, and what the lead has after it."""
    closing: str
    closed_by_next: bool
    """True if a turn has no end token, so that the model stops by opening the next turn."""
    always_prompts: bool
    tags_hold: bool
    """True if the template has generation tags, and they hold each answer with its end token."""


def render_with_answers(template: Template, messages: list[Message], wanted: Collection[int]) -> tuple[str, list[Span]]:
    """The conversation's text, and where the assistant's messages with the `wanted` numbers are in it."""
    # Tools differ from row to row, and do not change how a turn is written. Some templates need a list, though.
    arguments: dict[str, Any] = template.arguments | ({"tools": []} if "tools" in template.arguments else {})
    layout = _layout(template.text, _as_json(arguments))
    if layout.tags_hold:
        text, spans = template.tagged(messages)
        spans = [(min(_after_prompt(text, start, layout), stop), stop) for start, stop in spans]
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if len(wanted) == len(answers):
            return text, spans
        if len(spans) == len(answers):
            return text, [span for number, span in zip(answers, spans, strict=True) if number in wanted]
    if any("tool_responses" in message for message in messages):
        raise Unusable("an assistant's message holds 'tool_responses', which belong in messages of the role 'tool'")
    (text,) = template.render(messages)
    sign = next((sign for sign in _SIGNS if sign not in text), _SIGNS[0])
    # A template may test how a text starts or ends. The second way of marking leaves both as they are.
    for inside in (False, True):
        search = _Search(template, layout, messages, sign, inside=inside)
        if search.text == text:
            return text, [span for number, span in search.answers() if number in wanted]
    raise Unusable("it changes the messages' text in a way that hides where they are")


class _Search:
    def __init__(self, template: Template, layout: _Layout, messages: list[Message], sign: str, *, inside: bool):
        self._template, self._layout, self._sign, self._inside = template, layout, sign, inside
        self._messages = [_marked(each, f"{sign}{number}{sign}", inside) for number, each in enumerate(messages)]
        self.text, self._marks = _unmarked(template.render(self._messages)[0], sign)
        self._leads = {} if inside else {"user": layout.lead}
        self._closings: dict[bool, str] = {}

    def answers(self) -> Iterator[tuple[int, Span]]:
        """Each stretch that the assistant writes, after the number of its message."""
        numbers = self._shown()
        is_answer = [self._messages[number]["role"] == "assistant" for number in numbers]
        before, after = None, 0  # The message that was written last, and a place before which no later answer starts.
        for at, number in enumerate(numbers):
            marks, role = self._marks.get(number, []), self._messages[number]["role"]
            if not is_answer[at]:
                # A system message may be moved into a later turn.
                if max(marks) >= after and (role != "system" or is_answer[at + 1 : at + 2] == [True]):
                    before, after = number, max(marks)
                continue
            start = self._start(before, after)
            following = numbers[at + 1] if at + 1 < len(numbers) else None
            moved = self._text_after_results(number, start)
            after = self._end(number, following, start if moved else max([start, *marks]))
            if min(marks, default=start) < start or self._next_other(start) < after:
                raise Unusable("it does not keep the messages apart and in their order")
            yield number, (start, after)
            if moved:
                yield number, moved
            before, after = number, moved[1] if moved else after

    def _text_after_results(self, number: int, start: int) -> Span | None:
        """Gemma 4 writes the text of a message with tool calls after the results of those calls."""
        message, end = self._messages[number], max(self._marks.get(number, [start]))
        if not message.get("tool_calls") or end <= self._next_other(start):
            return None
        own = str(message["content"]).partition(self._sign)[0].strip()
        if not self.text.endswith(own, 0, end) or self._next_other(end - len(own)) < end:
            return None
        return end - len(own), _closed(self.text, end, self._layout.closing) or end

    def _shown(self) -> list[int]:
        """The numbers of the messages, without those that the template passes over."""
        roles = [message["role"] for message in self._messages]
        shown = [n for n, role in enumerate(roles) if n in self._marks or role == "assistant"]
        self._others = sorted(place for n in shown if roles[n] != "assistant" for place in self._marks[n])
        if hidden := set(range(len(roles))).difference(shown, [0] if roles[1:2] != ["assistant"] else []):
            rest = [message for number, message in enumerate(self._messages) if number not in hidden]
            if _unmarked(self._template.render(rest)[0], self._sign)[0] != self.text:
                raise Unusable(f"it does not write the text of a {roles[min(hidden)]!r} message")
        return shown

    def _next_other(self, place: int) -> int:
        """Where the next text that is not the assistant's begins."""
        at = bisect_right(self._others, place)
        return self._others[at] if at < len(self._others) else len(self.text)

    def _start(self, before: int | None, after: int) -> int:
        layout, text = self._layout, self.text
        prompt = layout.prompt
        if before is None:
            self._require_only_from_template(layout.header)
            start = _after(text, max(text.find(layout.header), 0), prompt) if layout.header else None
        elif (role := self._messages[before]["role"]) == "assistant":
            start = _after(text, after, prompt) or after
        elif role not in self._leads or (start := _after(text, after, self._leads[role])) is None:
            lead = self._lead_after(before)
            start = _after(text, after, lead)
            if start is None and lead.endswith(prompt) and prompt:  # What closes the last turn may differ.
                self._require_only_from_template(layout.header)
                place = text.find(layout.header, after, self._next_other(after))
                start = _after(text, place, prompt) if place >= 0 and not self._inside else None
            elif not self._inside and isinstance(self._messages[before]["content"], str):
                self._leads[role] = lead
        if start is None:
            raise Unusable("an answer does not begin as its generation prompt does")
        if layout.header.strip() and text.startswith(layout.header, start):  # Only the finished turn has a header.
            return start + len(layout.header)
        return start

    def _lead_after(self, number: int) -> str:
        try:
            return self._template.render(self._messages[: number + 1], prompting=True)[0].rpartition(self._sign)[2]
        except Unusable:
            if not self._layout.prompt:
                raise
            return self._layout.prompt  # Qwen 3.5 cannot prompt for a greeting that comes before any user's turn.

    def _end(self, number: int, following: int | None, written: int) -> int:
        """`written` is the last place that is known to be inside the answer."""
        layout, text, message = self._layout, self.text, self._messages[number]
        if following is None and not any(each["role"] != "assistant" for each in self._messages[number:]):
            return len(text.removesuffix(layout.header if layout.always_prompts else "").rstrip(" "))
        calls, limit = bool(message.get("tool_calls")), self._next_other(written)
        only_text = number in self._marks and not calls
        if only_text and (end := _closed(text, written, layout.closing)) is not None:
            return end
        next_role = None if following is None else self._messages[following]["role"]
        if next_role == "assistant":
            self._require_only_from_template(layout.header, message)
            limit = text.find(layout.header, written, limit) if layout.header else -1
        if only_text and (limit < 0 or layout.closed_by_next):
            return written  # The template joins it to the next answer, or has no end token for it.
        if calls not in self._closings:
            alone = self._template.render(self._messages[: number + 1])[0]
            self._closings[calls] = _last_tag(alone.removesuffix(layout.header if layout.always_prompts else ""))
        # The turn ends as it does when it is the last, or as a plain answer does.
        tags = {self._closings[calls], "" if layout.closed_by_next else _last_tag(layout.closing)} - {""}
        ends = [place + len(tag) for tag in tags if (place := text.rfind(tag, written, max(limit, 0))) >= 0]
        if not ends:
            raise Unusable("the end of an answer is not marked")
        for tag in tags:
            self._require_only_from_template(tag)
        end = max(ends)
        if layout.closed_by_next and next_role != "assistant" and (opening := _FIRST_TAG.match(text, end, limit)):
            return end + len(opening[0].rstrip())
        return end + (layout.closing.endswith("\n") and text.startswith("\n", end))

    def _require_only_from_template(self, wanted: str, *more: Any) -> None:
        """Before a search: what is searched for must not also be in the values that have no marks around them."""
        others = [each for each in self._messages if each["role"] != "assistant"]
        fields = [value for each in others for name, value in each.items() if name != "content" or self._inside]
        given = [value for name, value in self._template.arguments.items() if not name.endswith(("_token", "_tokens"))]
        if wanted.strip() and wanted.strip() in str([*fields, *given, *more]):
            raise Unusable(f"its marker {wanted.strip()!r} is also in a tool, a name or an argument")


def _marked(message: Message, mark: str, inside: bool) -> Message:
    def answer(text: str) -> str:
        # Only the end: the start may be reasoning that the template moves or drops.
        end = len(text.rstrip())
        return text[:end] + mark + text[end:] if end and not inside else text

    def other(text: str) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if inside:
            start = len(tag[0].rstrip()) if (tag := _FIRST_TAG.match(text)) else start + 1
            return text[:start] + mark + text[start:] if end else text
        return text[:start] + mark + text[start:end] + mark + text[end:] if end else text + mark

    if "content" not in message:
        return message
    if message["role"] == "assistant":
        return message | {"content": _each_text(message["content"], answer)}
    content = _each_text(message["content"], other)
    if content == message["content"] and message["role"] == "tool":
        content = other(str(content))  # A result without text, such as an empty list, as most templates print it.
    return message | {"content": content}


def _each_text(content: Any, change: Callable[[str], str], *, nested: bool = False) -> Any:
    """Content is a text, a list of parts, or any JSON that a tool gave."""
    if isinstance(content, str):
        return change(content)
    if isinstance(content, list | tuple):
        return [_each_text(each, change, nested=True) for each in content]
    if isinstance(content, dict) and "type" in content:
        return content | {name: change(content[name]) for name in ["text"] if isinstance(content.get(name), str)}
    if isinstance(content, dict):
        return {change(str(name)): _each_text(each, change, nested=True) for name, each in content.items()}
    return content if nested else change(str(content))


def _unmarked(marked: str, sign: str) -> tuple[str, dict[int, list[int]]]:
    """The text without its marks, and the places of each message's marks in it."""
    parts, place = marked.split(sign), 0
    marks: dict[int, list[int]] = {}
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        if not number.isdecimal():
            return marked, {}
        place += len(before)
        marks.setdefault(int(number), []).append(place)
    return "".join(parts[::2]), marks


def _after(text: str, place: int, lead: str) -> int | None:
    """The place after a lead that stands here. White space before it is the last message's."""
    place = _SPACE.match(text, place).end() if lead.strip() else place  # type: ignore[union-attr]
    lead = lead.lstrip() or lead
    bare = _PREFILL.sub("", lead)
    if text.startswith(lead, place):
        place += len(lead)
        # Tokenizers join the line break of empty reasoning to the prompt's.
        return place + (lead != bare and text.startswith("\n\n<", place - 1))
    return place + len(bare) if text.startswith(bare, place) else None


def _after_prompt(text: str, start: int, layout: _Layout) -> int:
    """The tags of some templates, such as SmolLM3's, open before the end of the prompt, which no model writes."""
    header = layout.header
    place = text.find(header, max(start - len(layout.prompt), 0), start + len(header)) if header.strip() else -1
    return max(start, _after(text, place, layout.prompt) or 0) if place >= 0 else start


def _closed(text: str, place: int, closing: str) -> int | None:
    place = _SPACE.match(text, place).end() if closing.strip() else place  # type: ignore[union-attr]
    closing = closing.lstrip() or closing
    return place + len(closing) if text.startswith(closing, place) else None


def _last_tag(text: str) -> str:
    found = _LAST_TAG.search(text[-200:])
    return found[1] if found else ""


def _shared(first: str, second: str) -> str:
    """What both begin with, in whole tags."""
    return _OPEN_TAG.sub("", common_start([first, second]))


@lru_cache(64)
def _layout(text: str, arguments: str) -> _Layout:
    template, sign = Template(text, json.loads(arguments)), _SIGNS[0]
    problem = Unusable("it does not write each message of a plain conversation once")
    # Templates for models that also see images may take text only as a list of parts.
    for content in (sign, [{"type": "text", "text": sign}]):
        probe = [{"role": role, "content": content} for role in ("user", "assistant") * 2]
        try:
            whole, asked = (each.split(sign) for each in template.render(probe, probe[:1]))
            lead = template.render(probe[:1], prompting=True)[0].rpartition(sign)[2]
            tagged, spans = template.tagged(probe) if template.has_tags else ("", [])
        except Unusable as error:
            problem = error if content == sign else problem
            continue
        if len(whole) == 5:
            break
    else:
        raise problem
    between, last = whole[2], whole[4]
    user_closing = _shared(lead, asked[-1])
    if asked[-1] == lead:  # The template prompts unasked, or the user's closing is all the prompt that it has.
        user_closing = _shared(tag[0] if (tag := _FIRST_TAG.match(lead)) else lead, between)
    header = lead.removeprefix(user_closing)
    header = _PREFILL.sub("", header)
    always_prompts = bool(header) and last.endswith(header)
    closing = _shared(between, last).rstrip(" ")
    if always_prompts:
        closing = last.removesuffix(header)
    if not closing.strip() and (tag := _FIRST_TAG.match(between)):
        closing = tag[0] if last.strip() else tag[0].rstrip()
    inside = "".join(tagged[start:stop] for start, stop in spans).split(sign)
    tags_hold = len(inside) == 3 and inside[1].strip().startswith(closing.strip())
    closed_by_next = not last.strip() and bool(closing.strip())
    prompt = header + lead.rpartition(header)[2] if header else ""
    return _Layout(lead, header, prompt, closing, closed_by_next, always_prompts, tags_hold)
