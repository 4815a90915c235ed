"""Reads the forms in which people keep chat data, and gives each row in the one form that a template takes."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from samestep.rows import Rows
from samestep.rows.columns import is_untyped
from samestep.rows.spans import is_list

Message = dict[str, Any]
PAIR = ("prompt", "completion")
BESIDE = ("tools", "chat_template_kwargs", "system")
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
}
_NOT_FOR_ROWS = {"chat_template", "messages", "add_generation_prompt", "continue_final_message"}


class Malformed(Exception):
    """A row is no conversation. The text goes on from the words "A row of FILE"."""


class Conversation(NamedTuple):
    messages: list[Message]
    arguments: dict[str, Any]
    """What else the template gets, such as `tools`."""
    prompt: int = 0
    """How many of the messages are only context."""


class Completion(NamedTuple):
    """A prompt and its completion as plain text, which no template touches."""

    prompt: str
    completion: str


def as_written(rows: Rows, columns: tuple[str, ...]) -> list[Any]:
    """Python rows with these columns and those that go with them, without what Arrow has added to their values."""
    if isinstance(rows, list):
        return [row if isinstance(row, Mapping) else {columns[0]: row} for row in rows]
    found = {}
    for field in (field for field in rows.schema if field.name in (*columns, *BESIDE)):
        values = rows[field.name].to_pylist()
        found[field.name] = values if is_untyped(field) else [_unfilled(value, field.type) for value in values]
    return [{name: values[number] for name, values in found.items()} for number in range(len(rows))]


def read_row(row: Mapping[str, Any], columns: tuple[str, ...]) -> Conversation | Completion:
    """The content of a row's one column of messages, or of its prompt and completion."""
    values: list[Any] = [row.get(name) for name in columns]
    if columns == PAIR:
        if isinstance(values[0], str) and isinstance(values[1], str):
            return Completion(values[0], values[1])
        roles = zip(("user", "assistant"), values, strict=True)
        values = [[{"role": role, "content": value}] if isinstance(value, str) else value for role, value in roles]
    elif isinstance(values[0], str):
        values = [_parsed(values[0], columns[0], list)]
    for name, value in zip(columns, values, strict=True):
        if not isinstance(value, list | tuple):
            raise Malformed(f"has {value!r:.60} in the column {name!r}, where a list of messages belongs")
    given = [message for value in values for message in value]
    messages = list(map(_message, given))
    arguments = _parsed(row.get("chat_template_kwargs"), "chat_template_kwargs", dict)
    if refused := _NOT_FOR_ROWS.intersection(arguments):
        raise Malformed(f"sets {min(refused)!r} in 'chat_template_kwargs', which a row cannot choose")
    if tools := _parsed(row.get("tools"), "tools", list):
        arguments = {"tools": tools} | arguments
    # Nobody writes that a user makes no tool calls. Such a row has been through Arrow, and all its nulls are filling.
    if any(each.get("role") == "user" and each.get("tool_calls", ()) is None for each in given):
        messages, arguments = _without_nulls(messages), _without_nulls(arguments)
    is_sharegpt = given and (columns == ("conversations",) or "from" in given[0])
    if is_sharegpt and row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    return Conversation(messages, arguments, len(messages) - len(values[-1]) if columns == PAIR else 0)


def require_usual_answers(messages: list[Message]) -> None:
    """An answer under another name would be taken for context, and never be trained on."""
    for role in {message["role"] for message in messages} - {"assistant"}:
        if _SHAREGPT_ROLES.get(role.lower()) == "assistant":
            raise Malformed(f"has a message of the role {role!r}, where an answer needs the role 'assistant'")


def _message(given: Any) -> Message:
    if not isinstance(given, (dict, Mapping)):
        raise Malformed(f"has {given!r:.60} among its messages, where an object with 'role' and 'content' belongs")
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise Malformed(f"has a message with neither 'role' nor 'from', only {list(message)!r:.100}")
    if "content" not in message and message["role"] != "assistant":
        raise Malformed(f"has a {message['role']!r} message with no content")
    return message


def _from_sharegpt(message: Message) -> Message:
    speaker = str(message.pop("from"))
    if (role := _SHAREGPT_ROLES.get(speaker.lower())) is None:
        raise Malformed(f"has a message from {speaker!r:.60}, which is none of {', '.join(_SHAREGPT_ROLES)}")
    if speaker == "function_call":
        calls = _parsed(message.pop("value", None), speaker, list, dict)
        functions = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}
    elif "value" in message:
        message["content"] = message.pop("value")
    return {"role": role} | message


def _parsed(value: Any, name: str, *kinds: type) -> Any:
    """Values of uneven shape are often kept as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) and value else value
    except ValueError:
        parsed = value
    if parsed and not isinstance(parsed, kinds):
        raise Malformed(f"has {value!r:.60} as its {name!r}, where a {kinds[0].__name__} or its JSON belongs")
    return parsed or kinds[0]()


def _unfilled(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives each object the keys of all others, with nulls. `datasets` may keep such objects as JSON instead."""
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {name: _unfilled(each, kind.field(name).type) for name, each in value.items() if each is not None}
    if isinstance(value, list) and is_list(kind):
        item = kind.value_type
        return [_unfilled(each, item) for each in value]
    return json.loads(value) if isinstance(kind, pa.JsonType) and value is not None else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
