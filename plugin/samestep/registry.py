"""Loads entry points, and finds the adapter for a foreign object among those of `samestep.adapters`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from samestep.errors import AdapterError

GROUP = "samestep.adapters"


class Adapter:
    """Base of all adapters. An entry point names a sequence of instances.

    `classes` holds names, so that an adapter need not import its library: "package.module.Class" claims one class,
    and a bare "Class" claims every class of that name. A claim covers subclasses. The claim nearest to the object's
    own class wins, and a full name beats a bare one.
    """

    classes: ClassVar[tuple[str, ...]] = ()

    def accepts(self, obj: Any) -> bool:
        """Whether an object of a claimed class really is what this adapter handles."""
        return True


@dataclass(frozen=True)
class Registration:
    """An adapter and where it comes from."""

    adapter: Adapter
    entry_point: str
    package: str


def installed[T](group: str, kind: type[T], *, several: bool = False) -> Iterator[tuple[T, str, str]]:
    """Each instance that a group's entry points name, alone or `several` in a sequence, with its name and package."""
    from importlib.metadata import entry_points

    def instances(loaded: Any) -> list[T]:
        found = list(loaded) if several else [loaded]
        if not all(isinstance(each, kind) for each in found):
            name = kind.__name__.lower()
            raise TypeError(f"it must name a sequence of {name} instances" if several else f"it must name a {name}")
        return found

    for point in entry_points(group=group):
        yield from ((each, point.name, _package(point)) for each in load_entry_point(point, instances))


def load_entry_point[T](point: Any, checked: Callable[[Any], T]) -> T:
    """What an entry point names, after `checked` has accepted it."""
    try:
        return checked(point.load())
    except Exception as error:
        raise AdapterError(
            f"The entry point {point.name} = {point.value!r} of package {_package(point)!r} is broken: "
            f"{type(error).__name__}: {error}. Repair or uninstall {_package(point)!r}."
        ) from error


def _package(point: Any) -> str:
    return str(point.dist.name) if point.dist else "an unknown package"


@cache
def registrations() -> tuple[Registration, ...]:
    """All installed adapters, loaded at the first call."""
    return tuple(Registration(*each) for each in installed(GROUP, Adapter, several=True))


def find_adapter[A: Adapter](obj: Any, kind: type[A]) -> A | None:
    """The adapter of this kind with the nearest claim on `obj`, if any."""
    candidates = [(entry, entry.adapter) for entry in registrations() if isinstance(entry.adapter, kind)]
    for cls in type(obj).__mro__:
        for name in (f"{cls.__module__}.{cls.__qualname__}", cls.__name__):
            claims = [(entry, each) for entry, each in candidates if name in each.classes and each.accepts(obj)]
            if len(claims) > 1:
                rivals = " and ".join(f"{type(each).__name__} of package {entry.package!r}" for entry, each in claims)
                raise AdapterError(f"{rivals} claim {name} equally. Uninstall one, or make its claim narrower.")
            if claims:
                return claims[0][1]
    return None
