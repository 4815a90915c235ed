"""States with one field changed: as they are, and with a checksum that fits the change."""

import copy
import re
import resource
import signal
from contextlib import contextmanager
from itertools import islice

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from samestep import DataError, Loader, Pack, StateError, Topology, mix, prepare
from samestep.state.envelope import _checksum
from tests.foreign import ways
from tests.foreign.helpers import TokenBudget, over, plain
from tests.support.data import Files, document, samples_of, through_json

ROWS = [document(n) for n in range(29)]
SMALL = {"lanes": 2, "shuffle_buffer": 8}
SECOND_OF_TWO = Topology.simulated(1, 2)


def mixed():
    data = mix({"a": (Files([20, 9]), {0: 1, 5: 2}), "b": (ROWS, 2)})
    return Loader(data, 3, repeat=True, pack=Pack(5), skip=[(2, 4)], **SMALL)


def own_stream():
    return prepare(DataLoader(ways.WithState(range(29)), 3, collate_fn=list), already_sharded=True)


LOADERS = {
    "indexed": lambda: Loader(ROWS, 3, grad_accum_steps=2),
    "indexed, padded": lambda: Loader(ROWS, 3, grad_accum_steps=2, drop_last=False),
    "stream": lambda: Loader(Files([12, 9, 8]), 3, grad_accum_steps=2, **SMALL),
    "replayed stream": lambda: Loader(Files([12, 9, 8], marks=False), 3, drop_last=False, **SMALL),
    "packed mix": mixed,
    "prepare, shuffled": lambda: prepare(plain(29, 3, shuffle=True), grad_accum_steps=2),
    "prepare, generator": lambda: prepare(plain(29, 3, shuffle=True, generator=torch.Generator().manual_seed(3))),
    "prepare, distributed": lambda: prepare(
        plain(58, 3, sampler=DistributedSampler(range(58), 2, 1)), topology=SECOND_OF_TWO
    ),
    "prepare, unknown sampler": lambda: prepare(over(TokenBudget(20))),
    "prepare, stream with a state": own_stream,
}
BATCHES = 8
SOLE_RECORDS = re.compile(
    r"/round/((number|cells|pass_index|order) |expansion|paces|plan/(borders|piece_rows|wanted_lanes))"
    r"|/bad_units |^/(pass_index|samples|batches) "
)
"""Nothing else in a state tells these, so another value can be a true place in the order, or in another one."""
MARKS = re.compile(r"/cursors/\d+/4 ")
"""Only a stream can judge its own marks, and what it raises is reported as a failure to read."""
DELETED = object()
OTHER_TYPES = [DELETED, None, "x", []]


def changes(value):
    """What may stand in a value's place: other types, and values of its own type that a schema lets through."""
    if type(value) is bool:
        return [*OTHER_TYPES, not value]
    if isinstance(value, int | float):
        return [*OTHER_TYPES, -1, 0, value - 1, value + 1, value + 6, 2**61, float("nan")]
    if isinstance(value, str):
        return [*OTHER_TYPES, "", value[:-1], value[::-1], value * 2]
    if isinstance(value, list):
        return [*OTHER_TYPES, value[::-1], value * 2, ["x"], [[0, 0, 0]]]
    return [*OTHER_TYPES, {}, 0, 2**61]


def variants(value):
    """Every copy of a JSON value with one place in it changed, after a description of the change."""
    for name in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        replaced = [(f" = {'deleted' if new is DELETED else new!r:.40}", new) for new in changes(value[name])]
        for change, new in [*replaced, *variants(value[name])]:
            variant = copy.copy(value)
            if new is DELETED:
                del variant[name]
            else:
                variant[name] = new
            if variant != value:
                yield f"/{name}{change}", variant


def samples(loader, batches):
    """Without padding, and through epochs of any length, because a changed state may move an epoch's end."""
    found = []
    for batch in islice((batch for _ in range(batches + 1) for batch in loader), batches):
        found += (samples_of(batch) if isinstance(batch, dict) else batch)[: loader.real_samples]
    return found


def state_after(name, count):
    loader = LOADERS[name]()
    samples(loader, count)
    return through_json(loader.state_dict())


class Runaway(BaseException):
    pass


@contextmanager
def bounded():
    """Turns an endless loop or a huge allocation into an error. A sound resume takes a few milliseconds."""

    def stop(*_):
        raise Runaway

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGVTALRM, stop)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30), limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, 5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("name", ["stream", "prepare, unknown sampler"])
def test_a_changed_state_never_resumes(name):
    loader = LOADERS[name]()
    for _, state in variants(state_after(name, 3)):
        with pytest.raises(StateError):
            loader.load_state_dict(state)


@pytest.mark.parametrize(("name", "stop"), [*((name, 15) for name in LOADERS), ("stream", 3)])
def test_a_changed_state_with_a_fitting_checksum_is_refused_or_resumes_soundly(name, stop):
    good, unbroken = state_after(name, stop), LOADERS[name]()
    samples(unbroken, stop)
    expected, failures, loader = samples(unbroken, 2 * BATCHES), [], LOADERS[name]()
    del good["checksum"]
    for change, state in variants(good):
        try:
            with bounded():
                loader.load_state_dict(state | {"checksum": _checksum(state)})
                accepted, loader = loader, LOADERS[name]()
                got = samples(accepted, BATCHES)
                assert len(got) >= BATCHES, "the loops are empty"
                if got != expected[: len(got)]:
                    assert SOLE_RECORDS.search(change), "other samples come"
                    assert_resumes(accepted, LOADERS[name]())
        except StateError:
            pass
        except (Exception, Runaway) as error:
            if not (isinstance(error, DataError) and MARKS.search(change)):
                failures.append(f"{change}: {error!r:.100}")
    assert not failures, "\n".join(failures)


def assert_resumes(running, fresh):
    try:
        fresh.load_state_dict(through_json(running.state_dict()))
    except StateError as error:
        raise AssertionError(f"a later state is refused: {error}") from None
    assert samples(fresh, 3) == samples(running, 3)
