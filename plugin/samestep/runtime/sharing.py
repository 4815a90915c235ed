"""Lets one rank ask a server for what all ranks need. The others take its answer from torch.distributed's store.

This is no collective. Whichever rank comes first does the work, so no rank waits for one that never comes.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from multiprocessing.pool import ThreadPool
from typing import Any

import torch.distributed as dist

from samestep.runtime.progress import listening, tick
from samestep.runtime.torch_internals import PrefixStore, Store, collectives_so_far, default_store

_FRESH_SECONDS = 120.0
_BEAT_SECONDS, _DEAD_AFTER_SECONDS = 1.0, 20.0
_PART_BYTES = 4 << 20
"""The store refuses a value of more than 8 MiB."""
_FAILED = b"failed"
_same_reads = ContextVar("same_reads", default=False)
_own_stores: list[Store | None] = []
"""In a process that a rank has forked: its own connection to the store, once it has one."""


@contextmanager
def same_reads() -> Iterator[None]:
    """All ranks read the same bytes in this block, so one of them may fetch those for all."""
    token = _same_reads.set(True)
    try:
        yield
    finally:
        _same_reads.reset(token)


def in_same_reads() -> bool:
    return _same_reads.get()


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def shared(question: str, ask: Callable[[], bytes]) -> bytes:
    """`ask()`, or what it has just given on another rank. Only a digest of the `question` reaches the store.

    A rank's n-th call gets the answer to another's n-th call, and only if no collective of the whole job lies between
    the two. So a second loader, or a restarted job, sees the files as they are by then.
    """
    turn = None
    with suppress(RuntimeError):  # Without the store, each rank asks for itself.
        while has_other_ranks() and (store := _store()) is not None:
            turn = _Turn(store, question)
            if turn.is_mine:
                break
            answer, is_old = turn.wait()
            if answer is not None:
                return answer
            if not is_old:
                break
    return turn.answer(ask) if turn and turn.is_mine else ask()


def side_by_side[T, R](function: Callable[[T], R], items: Iterable[T], threads: int = 32) -> list[R]:
    """`map` in threads, for calls that wait for a server. They have the caller's context, and their ticks reach it."""
    items, ticked, given_up = list(items), threading.Event(), threading.Event()
    if len(items) < 2:
        return list(map(function, items))

    def listener() -> None:
        if given_up.is_set():
            raise InterruptedError
        ticked.set()

    def call(context: Any, item: T) -> R:
        listener()
        result: R = context.run(listening, listener, lambda: function(item))
        return result

    # Not a ThreadPoolExecutor: a thread of that which hangs on storage would keep the process from ever ending.
    with ThreadPool(min(len(items), threads)) as pool:
        try:
            results = [pool.apply_async(call, (copy_context(), item)) for item in items]
            for result in results:
                while not result.ready():
                    result.wait(0.1)
                    if ticked.is_set():
                        ticked.clear()
                        tick()
                result.get()
            return [result.get() for result in results]
        finally:
            given_up.set()


class _Turn:
    """One asking of a question."""

    def __init__(self, store: Store, question: str) -> None:
        self._ranks = dist.get_world_size()
        # torchrun's store outlives a restart.
        moment = os.environ.get("TORCHELASTIC_RESTART_COUNT"), self._ranks, collectives_so_far()
        name = "samestep/shared/" + hashlib.sha256(f"{moment} {question}".encode(errors="replace")).hexdigest()[:32]
        self._store = PrefixStore(f"{name}/{store.add(f'{name}/rank {dist.get_rank()}', 1)}", store)
        self.is_mine = self._store.add("came", 1) == 1

    def answer(self, ask: Callable[[], bytes]) -> bytes:
        done, answer = threading.Event(), None
        threading.Thread(target=self._beat, args=(done,), daemon=True).start()
        token = _same_reads.set(False)  # The other ranks need only the answer.
        try:
            answer = ask()
        finally:
            _same_reads.reset(token)
            done.set()
            with suppress(RuntimeError):
                self._publish(answer)
        return answer

    def wait(self) -> tuple[bytes | None, bool]:
        """The answer, or None if its rank has failed or died. Also whether there is none only because it is too old."""
        started = heard = time.monotonic()
        beats, was_there = 0, self._store.check(["head"])
        while not self._store.check(["head"]):
            if (now := time.monotonic()) - heard > _BEAT_SECONDS and (count := self._store.add("beats", 0)) != beats:
                beats, heard = count, now
                tick()
            if now - heard > _DEAD_AFTER_SECONDS:
                return None, False
            time.sleep(min(0.002 + self._ranks / 10_000 + (now - started) / 20, 0.5))
        if (head := self._store.get("head")) == _FAILED:
            return None, False
        parts, finished = map(int, head.split())
        # An answer that this rank has waited for is fresh, whatever the two hosts' clocks say.
        if was_there and time.time() - finished > _FRESH_SECONDS:
            return None, True
        answer = b"".join(self._store.get(f"part {number}") for number in range(parts))
        if self._store.add("taken", 1) == self._ranks - 1:
            for number in range(parts):
                self._store.delete_key(f"part {number}")
        return answer, False

    def _publish(self, answer: bytes | None) -> None:
        store: Any = self._store
        starts = range(0, len(answer or b""), _PART_BYTES)
        for number, start in enumerate(starts):
            store.set(f"part {number}", (answer or b"")[start : start + _PART_BYTES])
        store.set("head", _FAILED if answer is None else f"{len(starts)} {time.time():.0f}")

    def _beat(self, done: threading.Event) -> None:
        with suppress(RuntimeError):
            while not done.wait(_BEAT_SECONDS):
                self._store.add("beats", 1)


def _store() -> Store | None:
    if not _own_stores:
        return default_store()
    if _own_stores[0] is None and hasattr(default_store(), "clone"):  # From torch 2.8.
        _own_stores[0] = default_store().clone()
    return _own_stores[0]


def _leave_the_parent_s_connection() -> None:
    if has_other_ranks():
        _own_stores.insert(0, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_parent_s_connection)
