"""Notes, at little cost, which module and which line made each node of the autograd graph.

Nodes are numbered as they are made, so the number at each module's start and end is enough for
modules. For lines, anomaly mode is on with its NaN check off, and with one line in place of its
formatted stack. It is on outside modules, and in the modules that `keep_lines_of` has named.
"""

import bisect
import contextlib
import functools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._autograd import _get_sequence_nr
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.fx import traceback as fx_traceback

from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.training.dynamo import never_compile, set_module_call
from tokensan.probes.pytorch.training.tensors import is_plain

_MACHINERY = ("torch.", "tokensan.probes.")
# These bound what is kept of forward passes that no backward pass follows.
_MAX_CALLS, _MAX_SPANS, _MAX_LINES_IN_A_ROW = 8, 1 << 16, 10_000
# Accelerate turns autocast on inside the model's `forward`, which DDP and PEFT wrap in turn.
_CALLS_BEFORE_AUTOCAST = 4
_PLAIN_VALUES = (type(None), bool, int, float, str)


class Held(NamedTuple):
    """A tensor, kept without its graph until its step is known to be sound."""

    tensor: Tensor
    version: int
    is_data: bool  # autograd did not compute it

    @staticmethod
    def of(tensor: Tensor) -> "Held":
        version = 0 if tensor.is_inference() else tensor._version
        return Held(tensor.detach(), version, tensor.grad_fn is None)

    def is_unchanged(self) -> bool:
        return self.tensor.is_inference() or self.tensor._version == self.version


@dataclass
class ModelCall:
    """A call of a module from outside any module."""

    model: weakref.ref[nn.Module]
    arguments: dict[int | str, Any]  # by position or keyword: a `Held`, a plain value, or `...`
    autocast: tuple[str, torch.dtype] | None = None


class Span(NamedTuple):
    """The module that made the nodes from `first_node` on, or None for code outside modules."""

    first_node: int
    module_id: int | None
    kind: type | None


class Notes:
    """What is known of the forward passes that lead to one backward pass."""

    def __init__(self) -> None:
        self.calls: deque[ModelCall] = deque(maxlen=_MAX_CALLS)
        self.spans: list[tuple[int, int | None, type | None]] = []
        self.first_with_a_line: int | None = None
        self.frames: dict[str, FrameType] = {}  # of the loss's lines; kept only with no GPU

    def span_of(self, node: Any) -> Span:
        place = bisect.bisect_right(self.spans, node._sequence_nr(), key=lambda span: span[0])
        return Span(*self.spans[place - 1]) if place else Span(0, None, None)


def line_of(node: Any) -> str | None:
    """Return the line that made `node`, as "file:line in function", if it was noted."""
    noted = node.metadata.get("traceback_") or [""]
    return noted[0] if noted[0] and "\n" not in noted[0] else None


class ForwardLog:
    """Follows the thread that trains. Calls under `no_grad` or torch.compile pass through."""

    def __init__(self) -> None:
        self.notes = Notes()
        self._thread: int | None = None  # None during a backward pass
        self._module: tuple[int | None, type | None] = None, None  # that is running
        self._wants_lines: dict[type | None, bool] = {}  # a class that is not here yet gets them
        self._is_noting = self._owns_anomaly_mode = self._is_used_up = False
        self._lines_left = self._looks_for_autocast = 0
        self._begin_call = contained("a module's call", self._note_call)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        call, format_stack = nn.Module.__call__, fx_traceback.format_stack
        our_call, our_stack = self._wrap_call(call), self._wrap_format_stack(format_stack)
        set_module_call(our_call)
        fx_traceback.format_stack = our_stack
        yield
        self.pause()
        if nn.Module.__call__ is our_call:
            set_module_call(call)
        if fx_traceback.format_stack is our_stack:
            fx_traceback.format_stack = format_stack

    def pause(self) -> bool:
        """Stop taking notes, and return whether lines were being noted."""
        was_noting, self._thread = self._is_noting, None
        self._note_lines(False)
        return was_noting

    def resume(self, with_lines: bool) -> None:
        self._thread, self._lines_left = threading.get_ident(), _MAX_LINES_IN_A_ROW
        self._note_lines(with_lines)

    def use_notes(self) -> Notes:
        """Return the notes for a backward pass. They also serve another of the same graph."""
        self._is_used_up = True
        return self.notes

    def forget_used_notes(self) -> None:
        if self._is_used_up:
            self.notes, self._is_used_up = Notes(), False

    def keep_lines_of(self, kinds: set[type | None]) -> None:
        """Of the module classes that have just had their first step, keep lines only in `kinds`."""
        for kind in {span[2] for span in self.notes.spans} - self._wants_lines.keys() - {None}:
            self._wants_lines[kind] = kind in kinds

    def _wrap_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        is_compiling, is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled

        @functools.wraps(call)
        def noted_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (
                not is_grad_enabled()
                or is_compiling()
                or self._thread != threading.get_ident()
                or get_eval_frame_callback() is not None
            ):
                return call(module, *args, **kwargs)
            outer = self._module
            if outer[0] is None:
                self._begin_call(module, args, kwargs)
            if self._looks_for_autocast:
                self._note_autocast()
            try:
                self._enter((id(module), type(module)))
                return call(module, *args, **kwargs)
            finally:
                self._enter(outer)

        never_compile(noted_call)
        return noted_call

    def _enter(self, module: tuple[int | None, type | None]) -> None:
        self._module = module
        self.notes.spans.append((_get_sequence_nr(), *module))
        if self._wants_lines.get(module[1], True) is not self._is_noting:
            self._note_lines(not self._is_noting)

    def _note_call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._is_used_up |= len(self.notes.spans) > _MAX_SPANS
        self.forget_used_notes()
        self._lines_left = _MAX_LINES_IN_A_ROW
        if not torch._C._are_functorch_transforms_active():
            named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
            with reading.unobserved():
                given = {name: _kept(each) for name, each in named}
            self.notes.calls.append(ModelCall(weakref.ref(model), given))
            self._looks_for_autocast = _CALLS_BEFORE_AUTOCAST

    def _note_autocast(self) -> None:
        self._looks_for_autocast -= 1
        for device in ("cuda", "cpu"):
            if torch.is_autocast_enabled(device) and self.notes.calls:
                self.notes.calls[-1].autocast = device, torch.get_autocast_dtype(device)
                self._looks_for_autocast = 0

    def _note_lines(self, is_wanted: bool) -> None:
        """Switch anomaly mode, unless the program is using it itself."""
        self._is_noting = is_wanted
        if not torch.is_anomaly_enabled():
            if is_wanted:
                self._owns_anomaly_mode = True
                torch.set_anomaly_enabled(True, False)
        elif not is_wanted and self._is_ours():
            self._owns_anomaly_mode = False
            torch.set_anomaly_enabled(False, True)

    def _is_ours(self) -> bool:
        return self._owns_anomaly_mode and not torch.is_anomaly_check_nan_enabled()

    def _wrap_format_stack(self, format_stack: Callable[[], list[str]]) -> Callable[[], list[str]]:
        def noted_line() -> list[str]:
            if fx_traceback.should_preserve_node_meta:  # torch.compile is tracing
                return format_stack()
            if not (self._owns_anomaly_mode and not torch.is_anomaly_check_nan_enabled()):
                return format_stack()[:-1]
            if self._thread != threading.get_ident() or get_eval_frame_callback() is not None:
                return []
            return self._note_line(sys._getframe().f_back)

        never_compile(noted_line)
        return noted_line

    def _note_line(self, frame: FrameType | None) -> list[str]:
        while frame is not None and str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
            frame = frame.f_back
        if frame is None:
            return []
        line = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        if self._module[0] is None:
            if not self.notes.calls:
                self.forget_used_notes()
            # A kept frame keeps its variables, and a GPU has no memory to spare for that.
            if not torch.cuda.is_initialized():
                self.notes.frames[line] = frame
            self._lines_left -= 1
            if self._lines_left <= 0:
                self.notes.frames.clear()
                self._note_lines(False)
        if self.notes.first_with_a_line is None:
            self.notes.first_with_a_line = _get_sequence_nr() - 1
        return [line]


def _kept(argument: object) -> object:
    if is_plain(argument):
        return Held.of(argument)
    if type(argument) in _PLAIN_VALUES:
        return argument
    if type(batch := reading.contents(argument)) is dict:
        return {name: Held.of(each) for name, each in batch.items() if is_plain(each)}
    return ...
