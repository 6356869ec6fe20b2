"""Replays a stretch of a routine, ATen calls and engines alike, as one CUDA graph.

The graph works on tensors of its own, so a replay copies the inputs in and clones the results.
"""

import functools
import gc
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cupola import _core
from cupola.base import locks, memory
from cupola.base.torch_private import current_raw_stream, pytree
from cupola.errors import Error
from cupola.runtime.interpreter import Interpreter, Routine, Sizes

_MOST_GRAPHS = 32
_MOST_COUNTED = 1024
# For each launch that a graph saves the host, the GPU may copy this much more.
_COPIED_BYTES = 1 << 20
# Beyond that much work the host is not what a call waits for, and a graph would only hold memory.
MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass(frozen=True)
class _Lane:
    """One stream's graphs share memory, as each replay copies out before the next starts."""

    pool: Any = field(default_factory=torch.cuda.graph_pool_handle)
    lock: Any = field(default_factory=locks.lock)


class Recorder:
    """Calls a routine that writes to none of its inputs, and records the calls that recur.

    `runners` are those of `interpreter.engines`. The routine makes that many `launches`.
    """

    def __init__(
        self,
        routine: Routine,
        interpreter: Interpreter,
        runners: Sequence[_core.Runner],
        launches: int,
    ) -> None:
        self._routine, self._interpreter, self._runners = routine, interpreter, runners
        self._own = [runners[step["engine"]] for step in routine["steps"] if "engine" in step]
        self._saved = launches - 1 - len(routine["inputs"]) - len(routine["outputs"])
        self._direct = interpreter.prepare(routine)
        self._device = interpreter.device
        self._graphs: dict[Hashable, _Graph | None] = {}  # None for a call that cannot have one.
        self._calls = Counter[Hashable]()
        self._lanes: dict[int, _Lane] = {}

    def __call__(self, sizes: Sizes, *inputs: Any) -> Any:
        stream = current_raw_stream(self._device.index)
        key: list[Hashable] = [stream, *sizes.values()]
        for x in inputs:
            if type(x) is not Tensor or x.layout != torch.strided:
                return self._direct(inputs, sizes)
            key += x.shape, x.stride(), x.dtype
        recorded = self._graphs.get(tuple(key))
        if recorded is None or torch.cuda.is_current_stream_capturing():
            return self._unrecorded(tuple(key), stream, inputs, sizes)
        for runner in self._own:
            runner.check_faults()
        with self._lanes[stream].lock:
            for own, given in zip(recorded.inputs, inputs):  # noqa: B905 (the key has their count)
                own.copy_(given)
            recorded.graph.replay()
            return [x.clone() for x in recorded.outputs]

    def _unrecorded(self, key: Hashable, stream: int, inputs: Sequence[Any], sizes: Sizes) -> Any:
        if not self._is_due(key):
            return self._direct(inputs, sizes)
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return self._direct(inputs, sizes)
            outputs, is_fit = self._try(inputs, sizes)
            self._graphs[key] = self._record(stream, inputs, sizes) if is_fit else None
        return outputs

    def _is_due(self, key: Hashable) -> bool:
        """As for an engine: at the second call, and failing that after twice as many."""
        if key in self._graphs or len(self._graphs) >= _MOST_GRAPHS:
            return False
        if len(self._calls) >= _MOST_COUNTED:
            self._calls.clear()
        calls = self._calls[key] = self._calls[key] + 1
        return calls > 1 and calls.bit_count() == 1 and _is_only_thread()

    def _try(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[Any, bool]:
        """Makes a call, and sees whether a graph could do the same, and would gain by it."""
        touched, stays_home = 0, all(x.device == self._device for x in inputs)

        def watch(result: Any) -> None:
            nonlocal touched, stays_home
            for x in pytree.tree_leaves(result):
                stays_home &= isinstance(x, Tensor) and x.device == self._device
                touched += x.nbytes if stays_home else 0

        try:
            with _no_waits():
                outputs = self._interpreter.prepare(self._routine, watch)(inputs, sizes)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return self._direct(inputs, sizes), False
        copied = [*inputs, *outputs]
        if not stays_home or not all(map(_is_copied_as_it_lies, copied)):
            return outputs, False
        is_cheap = sum(x.nbytes for x in copied) <= self._saved * _COPIED_BYTES
        return outputs, is_cheap and touched <= MOST_BYTES and touched > 0

    def _record(self, stream: int, inputs: Sequence[Tensor], sizes: Sizes) -> _Graph | None:
        engines = [functools.partial(x.capture, stream) for x in self._runners]
        run = replace(self._interpreter, engines=engines).prepare(self._routine)
        lane, graph = self._lanes.get(stream) or _Lane(), torch.cuda.CUDAGraph()
        # The graph's tensors serve later calls too, which may be outside inference mode.
        with torch.inference_mode(False), torch.no_grad(), _no_collection():
            try:
                own = [x.new_empty_strided(x.shape, x.stride()) for x in inputs]
                with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                    graph.capture_begin(lane.pool, capture_error_mode="relaxed")
                    try:
                        outputs = run(own, sizes)
                    finally:
                        graph.capture_end()
            except (RuntimeError, MemoryError, Error):  # Direct calls do without its memory.
                return None
        self._lanes[stream] = lane
        return _Graph(graph, own, outputs)


def _is_copied_as_it_lies(value: object) -> bool:
    return isinstance(value, Tensor) and memory.is_dense(value)


def _is_only_thread() -> bool:
    """PyTorch's ops give the GIL away, so no lull lasts through them.

    During a capture another thread could neither wait for the GPU nor draw random numbers on it.
    The thread that watches tqdm's bars does neither.
    """
    idle = {x.ident for x in threading.enumerate() if type(x).__module__.startswith("tqdm.")}
    return len(sys._current_frames().keys() - idle) == 1


@contextmanager
def _no_waits() -> Iterator[None]:
    """An op that would wait for the GPU, as none may in a capture, raises instead."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # An earlier call has given the ops' own.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_collection() -> Iterator[None]:
    """An engine that is freed waits for the whole GPU."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
