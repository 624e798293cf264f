"""The memory behind arrays, and the record of work that has not run yet."""

from __future__ import annotations

import contextvars
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from hal.base.errors import TraceError
from hal.base.locks import fork_safe_lock
from hal.graph.node import CHECKED, SHARED, Node, ordered
from hal.lazy.templates import Templates, record
from hal.runtime.buffer import Buffer
from hal.runtime.device import Device

_MOST_PENDING = 2000  # operations
_LANDMARK = 64  # operations by which a place in a loop is recognised
_BYTES_PER_OPERATION = 1 << 18  # pending work keeps its inputs alive, so new inputs count towards the bound
_ESCAPED = (
    "this array was made inside a hal.jit function and has no value or memory of its own; return it, by "
    "itself or in a tuple, list, dict or dataclass"
)

lock = fork_safe_lock()


class Tracer(Protocol):
    device: Device | None

    def stand_in(self, storage: Storage) -> Storage:
        """The storage that plays the part of an outside one in this trace."""


class Watcher(Protocol):
    """Relies on a storage's value staying as it is."""

    valid: bool


tracer: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("tracer", default=None)


class Storage:
    """What an array and its views share: a buffer that holds its value, or a node that will compute it.

    No two storages share either. Once a node has run it turns into an input, for all who recorded it.
    """

    buffer: Buffer | None = None
    ready: Buffer | None = None  # the buffer, if a run can take it with no further care
    node: Node | None = None
    previous: Node | None = None  # the input that held the value before the writes now pending
    trace: Tracer | None = None  # inside which it was made
    watchers: weakref.WeakSet[Watcher] | None = None
    written = False
    readonly = False

    def __init__(self, buffer: Buffer | None) -> None:
        self.buffer = self.ready = buffer

    def hold(self, buffer: Buffer) -> None:
        if self.node is not None:
            _make_input(self.node, buffer)
        self.buffer, self.previous, self.readonly = buffer, None, buffer.readonly
        self.ready = None if buffer.faults or buffer.shared else buffer

    def visible(self) -> Storage:
        """This storage, or what stands for it in the trace under way."""
        active = tracer.get()
        if self.trace is active:
            return self
        if self.trace is not None or active is None:
            raise TraceError(_ESCAPED)
        return active.stand_in(self)

    def value(self) -> Node:
        node = self.node
        if node is None:
            with lock:
                if self.node is None:
                    if self.buffer is None:
                        raise ValueError("this array was donated to a jitted function, which took its memory")
                    self.node = _make_input(
                        Node("input", (), self.buffer.shape, self.buffer.dtype), self.buffer
                    )
                    _pending.cost += self.buffer.nbytes // _BYTES_PER_OPERATION
                node = self.node
        return node

    def about_to_change(self) -> None:
        watchers, self.watchers, self.written = self.watchers, None, True
        for watcher in watchers or ():
            watcher.valid = False


def _make_input(node: Node, buffer: Buffer) -> Node:
    node.op, node.inputs, node.attr, node.sizes = "input", (), buffer, ()
    node.marks = (CHECKED if buffer.faults else 0) | (SHARED if buffer.shared else 0)
    return node


class _Pending:
    def __init__(self) -> None:
        self.entries: list[tuple[weakref.ref[Storage], Device]] = []
        self.constants: weakref.WeakKeyDictionary[Storage, Device] = weakref.WeakKeyDictionary()
        self.cost = 0
        self.recent: deque[str] = deque(maxlen=_LANDMARK)
        self.landmark: deque[str] | None = None  # what `recent` was at the last cut
        self.templates = Templates()

    def storages(self) -> dict[Storage, Device]:
        """Those that are alive and have not run. Constants may wait for ever, so they are set aside."""
        count, waiting = 0, {}
        # Another thread may append a storage and drop the one it came from, so this follows the list's end.
        for entry in self.entries:
            count += 1
            if (storage := entry[0]()) is not None and storage.buffer is None and storage.node is not None:
                if storage.node.inputs:
                    waiting[storage] = entry
                else:
                    self.constants[storage] = entry[1]
        self.entries[:count] = waiting.values()
        return {storage: device for storage, (_, device) in waiting.items()}

    def is_due(self) -> bool:
        """Whether to cut the record here. Cut at the same place each time, a loop reuses its executable."""
        if self.cost <= _MOST_PENDING:
            return False
        return self.landmark is None or self.recent == self.landmark or self.cost > 2 * _MOST_PENDING

    def cut(self) -> None:
        with lock:
            self.cost = 0
            run(self.storages())


_pending = _Pending()


def computed_by(node: Node, device: Device) -> Storage:
    """A new storage for a new node."""
    storage = Storage(None)
    storage.node, storage.trace = node, tracer.get()
    if storage.trace is None:
        _defer({storage: node}, device)
    return storage


def holding(buffer: Buffer) -> Storage:
    """A new storage for a new buffer. Inside a trace, each call of the function starts from its contents."""
    storage = Storage(None)
    storage.hold(buffer)
    active = tracer.get()
    if active is None or buffer.shared:
        return storage
    start = active.stand_in(storage).value()
    return computed_by(Node("reshape", (start,), start.shape, start.dtype), buffer.device)


def write(values: dict[Storage, Node], device: Device, keep_if_bad: bool = True) -> None:
    """Gives visible storages new values at once. The old ones stay intact if a new depends on a bad index,
    which takes a wait. Without `keep_if_bad`, the error is raised when the new value is read."""
    if tracer.get() is not None:
        for storage, node in values.items():
            storage.node, storage.written = node, True
        return
    with lock:
        for node in values.values():
            if keep_if_bad and node.marks & CHECKED:
                _raise_bad_indices(node, device)
        before = {s: (s.node, s.buffer, s.ready, s.previous) for s in values}
        try:
            for storage, node in values.items():
                old = storage.value() if storage.buffer is not None else storage.previous
                if storage.watchers:
                    old = None  # its buffer is part of a compiled function
                storage.about_to_change()
                storage.node, storage.buffer, storage.ready, storage.previous = node, None, None, old
            _defer(values, device, now=any(s.previous is not None and s.previous.attr.shared for s in values))
        except BaseException:
            for storage, state in before.items():
                if storage.buffer is None:
                    storage.node, storage.buffer, storage.ready, storage.previous = state
            raise


def finished(storage: Storage) -> Buffer:
    """The storage's buffer, with the work that fills it enqueued."""
    if storage.trace is not None:
        raise TraceError(_ESCAPED)
    while (buffer := storage.buffer) is None:
        with lock:
            storage.value()
            if storage.buffer is None:  # or another thread ran it meanwhile
                run({storage: _pending.storages().get(storage) or _pending.constants[storage]})
    return buffer


def share(storage: Storage) -> Buffer:
    """The storage's buffer, for someone who may read and write it at any time."""
    with lock:
        buffer = finished(storage)
        buffer.synchronize()
        if not buffer.shared:
            run_readers(storage)
            storage.about_to_change()
            buffer.shared = True
            storage.hold(buffer)
    return buffer


def is_shared(storage: Storage) -> bool:
    return storage.buffer is not None and storage.buffer.shared


def watch(storage: Storage, watcher: Watcher) -> None:
    if storage.watchers is None:
        storage.watchers = weakref.WeakSet()
    storage.watchers.add(watcher)


def unwatch(storage: Storage) -> None:
    """Makes the storage's buffer safe to overwrite: if compiled functions rely on it, they keep it."""
    if storage.watchers and storage.buffer is not None:
        old = storage.buffer
        new = old.device.allocate(old.shape, old.dtype)
        old.device.queue.copy(new, old)
        replace(storage, new)


def replace(storage: Storage, buffer: Buffer) -> None:
    """Gives the storage the contents of `buffer`, which is new or its own."""
    with lock:
        storage.about_to_change()
        if storage.buffer is not None and storage.buffer.shared and buffer is not storage.buffer:
            buffer.device.queue.copy(storage.buffer, buffer)
        else:
            storage.node = None
            storage.hold(buffer)


def give_up(storage: Storage) -> None:
    """Marks a storage whose buffer another now has."""
    storage.buffer = storage.ready = storage.node = None


def _raise_bad_indices(node: Node, device: Device) -> None:
    marked = [x for x in ordered([node]) if x.marks & CHECKED]
    checks = [x for x in marked if x.op == "check"]
    words = [computed_by(Node("reshape", x.inputs[1:], (), x.inputs[1].dtype), device) for x in checks]
    run(dict.fromkeys(words, device))
    for x in marked:
        if x.op == "input":
            x.attr.synchronize()
    for check, word in zip(checks, words):
        if word.buffer is not None and word.buffer.numpy():
            raise IndexError(check.attr)
    for x in marked:
        x.marks &= ~CHECKED
        if x.op == "check":
            x.op, x.inputs, x.attr = "reshape", x.inputs[:1], None


def _defer(values: dict[Storage, Node], device: Device, now: bool = False) -> None:
    for storage, node in values.items():
        _pending.entries.append((weakref.ref(storage), device))
        _pending.recent.append(node.op)
        _pending.cost += 1
        now = now or bool(node.marks & SHARED)
    if now:
        run(dict.fromkeys(values, device))
    elif _pending.is_due():
        _pending.landmark = _pending.recent.copy()
        _pending.cut()


def run_all() -> list[Storage]:
    """Enqueues all pending work, and gives the storages that it was for."""
    with lock:
        waiting = _pending.storages()
        waiting.update(
            {s: d for s, d in _pending.constants.items() if s.buffer is None and s.node is not None}
        )
        _pending.cost, _pending.landmark = 0, None  # so that a loop's rounds are all cut at the same places
        run(waiting)
    return list(waiting)


def run_readers(storage: Storage) -> None:
    """Enqueues the pending work that reads a storage's buffer."""
    with lock:
        if storage.node is not None:
            run(_readers({storage.node}, _pending.storages()))


def _readers(inputs: set[Node], waiting: dict[Storage, Device]) -> dict[Storage, Device]:
    reading = set(inputs)
    for node in ordered(storage.value() for storage in waiting):
        if not reading.isdisjoint(node.inputs):
            reading.add(node)
    return {storage: device for storage, device in waiting.items() if storage.node in reading}


def run(wanted: dict[Storage, Device]) -> None:
    """Enqueues the work that these storages need, as one executable for each device."""
    with lock:
        for device in dict.fromkeys(wanted.values()):
            storages = [
                storage for storage, its in wanted.items() if its is device and storage.buffer is None
            ]
            if storages:
                _run(storages, device)
        if _pending.cost > _MOST_PENDING // 2:  # better here than in the middle of a loop's next round
            _pending.cut()


def _run(wanted: Iterable[Storage], device: Device) -> None:
    waiting = _pending.storages()
    storages = dict.fromkeys(wanted)
    while True:
        nodes = ordered(
            [*(s.value() for s in storages), *(s.previous for s in storages if s.previous is not None)]
        )
        count = len(storages)
        if len(waiting) > count:
            # What is computed on the way is kept if an array still names it; and before a buffer is
            # overwritten, everything that was recorded as reading it runs too.
            needed = set(nodes)
            storages.update({s: None for s in waiting if s.node in needed})
            replaced = {s.previous for s in storages if s.previous is not None}
            replaced.update(node for node in nodes if node.op == "call")  # one run gives all of its results
            storages.update(dict.fromkeys(_readers(replaced, waiting) if replaced else ()))
        if len(storages) == count:
            break
    old = {i: s.previous for i, s in enumerate(storages) if s.previous is not None}
    into = {i: node for i, node in old.items() if node.attr.shared}
    donated = {i: node for i, node in old.items() if i not in into}
    recording = record(nodes, [storage.value() for storage in storages], frozenset(), into, donated)
    plan, varying = _pending.templates.plan(recording, device)
    scalars = [*(node.attr for node in recording.scalars), *varying]  # outside a trace, one holds its bits

    def commit(results: list[Buffer]) -> None:
        for storage, buffer in zip(storages, results):
            storage.hold(buffer)

    plan.run([leaf.attr for leaf in recording.leaves], (), scalars, device.queue, commit)
