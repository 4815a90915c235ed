"""The envelope of every saved state: plain JSON with a format version, a kind and a checksum."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from samestep.checks import check_size
from samestep.errors import StateError

FORMAT = 2
MAX_STATE_BYTES = 64 << 20
_LONG_TEXT = 4096
_BOXED = ("order", "settings")
"""Dicts whose keys depend on the options. A state holds each in a tuple of one."""

Count = Annotated[int, Field(ge=0, lt=2**62, strict=True)]


class Record(BaseModel):
    """Base of the models that describe a state's content."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def from_format_1(self) -> Self:
        """This content as format 2 has it. Format 2 only adds fields, so format 1 is read by the same models."""
        return self

    def contradiction(self) -> str | None:
        """What in this content no run can have saved, although each field is valid by itself."""
        return None


def seal(kind: str, content: Record) -> dict[str, Any]:
    """The state to hand to the user. `kind` names what made it: "Loader" or "prepare"."""
    state = {"format": FORMAT, "kind": kind, **content.model_dump(mode="json")}
    # torch.distributed.checkpoint takes dicts and their lists apart, and loads only the keys that a new loader has too.
    whole = {name: tuple(value) for name, value in state.items() if _holds_dicts(value)}
    whole |= {name: (state[name],) for name in _BOXED if name in state}
    return {**state, **whole, "checksum": _checksum(state)}


def verify(state: Any) -> dict[str, Any]:
    """The content of an undamaged state of any kind, with the key "kind"."""
    check_size(state, "state", MAX_STATE_BYTES, StateError)
    if not isinstance(state, dict) or type(state.get("format")) is not int:
        raise StateError(
            f"Expected a state from loader.state_dict(), but this {type(state).__name__} has no format number."
        )
    if not 1 <= state["format"] <= FORMAT:
        remedy = "Upgrade samestep." if state["format"] > FORMAT else "The state is damaged; use another checkpoint."
        raise StateError(f"The state has format {state['format']}, and this release reads 1 to {FORMAT}. {remedy}")
    content = _unboxed({name: value for name, value in state.items() if name != "checksum"})
    try:
        checksum = _checksum(content)
    except (TypeError, ValueError) as error:
        raise StateError(f"The state is damaged: it is not plain JSON ({error}). Use another checkpoint.") from None
    if not isinstance(saved := state.get("checksum"), str) or saved != checksum:
        raise StateError(
            f"The state is damaged: it was saved with checksum {saved!r:.40}, but its content gives {checksum!r}. "
            "Use another checkpoint."
        )
    del content["format"]
    return content


def unseal[R: Record](state: Any, kind: str, model: type[R]) -> R:
    """The content of a state, after every check that needs no data."""
    content = verify(state)
    if (saved := content.pop("kind", None)) != kind:
        raise StateError(f"The state was saved by {saved!r}, but this loader comes from {kind!r}. Build it as before.")
    record = validated(model, content, "The state")
    record = record.from_format_1() if state["format"] == 1 else record
    if found := record.contradiction():
        raise StateError(f"The state is damaged: {found}. Use another checkpoint.")
    return record


def validated[R: Record](model: type[R], content: Any, where: str) -> R:
    """Saved content as a record. `where` opens the error's sentence."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise StateError(
            f"{where} is damaged or from a newer release: {first['loc']}: {first['msg']}. "
            "Upgrade samestep, or use another checkpoint."
        ) from None


def parse(text: str | bytes) -> Any:
    """A state from its JSON text."""
    check_size(text, "state", MAX_STATE_BYTES, StateError)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StateError(f"The state is damaged: it is not valid JSON ({error}). Use another checkpoint.") from None


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Each entry that differs, with both values. Empty if there is none."""
    names = [name for name in {**saved, **current} if saved.get(name) != current.get(name)]
    return "; ".join(f"{name} was {saved.get(name)!r:.300} and is now {current.get(name)!r:.300}" for name in names)


def require_same(what: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse a state that was saved with other `what`."""
    if found := differences(saved, current):
        raise StateError(
            f"The state was saved with other {what}: {found}. Resuming would train on other samples. "
            f"Go back to the saved {what}, or start the data afresh."
        )


def _unboxed(content: dict[str, Any]) -> dict[str, Any]:
    boxes = {name: content[name] for name in _BOXED if _holds_dicts(content.get(name))}
    return content | {name: box[0] for name, box in boxes.items() if len(box) == 1}


def _checksum(content: dict[str, Any]) -> str:
    content = content if content.get("format") == 1 else _shortened(_unboxed(content))
    # Some JSON tools write 1.0 as 1.
    plain = json.loads(json.dumps(content), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return xxhash.xxh3_64_hexdigest(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode())


def _shortened(value: Any) -> Any:
    """Long text, such as the list of files, stands for its digest. That is found once, and not at every save."""
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if _holds_dicts(value):
        return list(map(_shortened, value))
    return _text_digest(value) if isinstance(value, str) and len(value) > _LONG_TEXT else value


def _holds_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], dict)


@lru_cache(64)
def _text_digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
