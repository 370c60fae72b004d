"""Checks the loss before each backward pass, and the gradients after it.

On a CPU both are read at once, while the graph and the program's variables can still be examined.
From a GPU they are copied without waiting, and read at a later step. The policy `assert` waits.
"""

import atexit
import contextlib
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_update
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_update

from tokensan.probes.attaching.own_errors import contained
from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.training import graph
from tokensan.probes.pytorch.training.backward import Backward, Caller, Progress
from tokensan.probes.pytorch.training.dynamo import uncompiled
from tokensan.probes.pytorch.training.forward import ForwardLog, Notes
from tokensan.probes.pytorch.training.models import models_of
from tokensan.probes.pytorch.training.recording import report
from tokensan.probes.pytorch.training.tensors import Sums, is_float, is_on_a_gpu, parts_to_check
from tokensan.probes.pytorch.training.weights import named_weights
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Cause
from tokensan.tracer.write.flood import Allowance
from tokensan.tracer.write.switch import current_policy

_MAX_TAPS = 16  # those nearest to the loss
_RERUN_BURST, _RERUNS_PER_SECOND = 8, 1 / 60  # each takes a forward pass


class Watcher:
    def __init__(self) -> None:
        self.scaled: tuple[Any, Any] | None = None  # a `GradScaler`, and the loss that it scaled
        self._log = ForwardLog()
        self._optimizers: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()
        self._by_hand = Progress()  # of a program that has no optimizer
        self._unread: deque[Backward] = deque()
        self._resumes_with_lines = False
        self._has_new_weights = True
        self._reruns = Allowance(_RERUN_BURST, _RERUNS_PER_SECOND)
        self._pid = os.getpid()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        read_the_rest = contained("the last steps", self._read_the_rest)
        with (
            self._log.installed(),
            before_each_update(uncompiled(contained("Optimizer.step", self._before_update))),
            after_each_update(uncompiled(contained("Optimizer.step", self._after_update))),
        ):
            atexit.register(read_the_rest)
            yield
            atexit.unregister(read_the_rest)
            read_the_rest()

    def add_optimizer(self, optimizer: Any) -> None:
        self._optimizers.setdefault(optimizer, Progress())
        self._has_new_weights = True
        if torch._C._current_graph_task_id() == -1:
            self._log.resume(with_lines=True)

    def end_scaled_step(self) -> None:
        """Count a step that a `GradScaler` may have skipped."""
        self.scaled = None
        for progress in self._optimizers.values():
            progress.count_update()

    def begin(self, outputs: Sequence[Any], fills_gradients: bool) -> Backward | None:
        """Check the loss, and return what `end` needs, or None if this pass is not watched."""
        self._resumes_with_lines = self._log.pause()
        if not fills_gradients:
            return None
        notes = self._log.use_notes()
        self._resumes_with_lines = not notes.calls  # or else the model's next call does that
        try:
            with reading.unobserved(), torch.no_grad():
                if not outputs or not all(map(is_float, outputs)) or _is_capturing():
                    return None
                backward = self._prepare(outputs, notes)
                is_broken = not backward.is_late and backward.loss.broken()
            self._read_arrived()
            if is_broken:
                self._report_loss(backward, outputs)
            return backward
        finally:
            notes.frames.clear()

    def end(self, backward: Backward | None, has_finished: bool) -> None:
        try:
            if backward is not None:
                for tap in backward.taps:
                    tap.hook.remove()
                if has_finished:
                    self._check_gradients(backward)
        finally:
            self._log.resume(self._resumes_with_lines)

    def _prepare(self, outputs: Sequence[Tensor], notes: Notes) -> Backward:
        scaler, unscaled = self.scaled or (None, None)
        losses: Sequence[Any] = outputs if scaler is None else [unscaled]
        loss = Sums([each for each in losses if is_float(each) and each.numel() == 1])
        scale = None if scaler is None else Sums([scaler._scale])
        is_late = is_on_a_gpu(outputs[0]) and current_policy() is not Policy.ASSERT
        # With an optimizer to name the parameters, only the nodes that have a line are walked.
        first = notes.first_with_a_line if self._optimizers else 0
        nodes = [] if first is None else graph.walk([each.grad_fn for each in outputs], first)
        singular = [*filter(graph.is_singular, nodes)]
        losses_of_labels = [*filter(graph.takes_labels, nodes)]
        self._log.keep_lines_of({notes.span_of(each).kind for each in singular + losses_of_labels})
        taps = [graph.GradientTap(node, notes) for node in singular[:_MAX_TAPS]]
        candidates = self._parameters() or {self._by_hand: graph.leaves(nodes)}
        backward = Backward(
            notes,
            loss,
            scale,
            is_late,
            {progress: progress.updates for progress in candidates},
            {key: [(each, _state_of(each)) for each in held] for key, held in candidates.items()},
            taps,
        )
        if is_late:
            in_the_loss = [each for each in nodes if notes.span_of(each).kind is None]
            self._keep_for_later(backward, in_the_loss + losses_of_labels)
        return backward

    def _keep_for_later(self, backward: Backward, nodes: list[graph.Node]) -> None:
        """Keep the evidence that would be gone by the time that a GPU's sums arrive."""
        backward.caller = Caller.here()
        backward.operands = [*graph.operands(nodes, backward.notes, small_only=True)]
        if self._has_new_weights:
            self._has_new_weights = False
            models = models_of(backward.notes)
            trained = {n: w for each in models for n, w in named_weights(each) if w.requires_grad}
            backward.first_weights = [*trained], Sums([*trained.values()])

    def _parameters(self) -> dict[Progress, list[Tensor]]:
        found = {}
        for optimizer, progress in self._optimizers.items():
            groups = reading.attribute(optimizer, "param_groups") or ()
            held = [each for group in groups for each in group["params"] if each.requires_grad]
            found[progress] = held
            version = held[0]._version if held else None
            if version != progress.version and not progress.runs_hooks:
                progress.count_update()
            progress.version = version
        return found

    def _report_loss(self, backward: Backward, outputs: Sequence[Tensor]) -> None:
        with reading.unobserved():
            backward.nodes = graph.walk([each.grad_fn for each in outputs])
            reached = set(map(id, graph.leaves(backward.nodes)))
        backward.optimizers = [
            progress
            for progress, candidates in backward.candidates.items()
            if any(id(parameter) in reached for parameter, _ in candidates)
        ]
        try:
            self._conclude(backward, Cause.NAN_LOSS)
        except BaseException:
            for tap in backward.taps:
                tap.hook.remove()
            raise
        finally:
            backward.nodes = []

    def _check_gradients(self, backward: Backward) -> None:
        with reading.unobserved(), torch.no_grad():
            parts, backward.optimizers = [], []
            for progress, candidates in backward.candidates.items():
                filled = [each for each, before in candidates if _state_of(each) != before]
                if filled:
                    progress.has_gradients = True
                    backward.optimizers.append(progress)
                for parameter in filled:
                    found = [] if parameter.grad is None else parts_to_check(parameter.grad)
                    parts += found
                    backward.parameter_ids += [id(parameter)] * len(found)
            backward.gradients, backward.candidates = Sums(parts), {}
        if backward.is_late:
            self._unread.append(backward)
        else:
            self._read(backward)
        self._by_hand.count_update()

    def _read(self, backward: Backward) -> None:
        with reading.unobserved():
            cause = Cause.NAN_LOSS if backward.loss.broken() else None
            cause = cause or (Cause.NAN_GRADIENT if backward.broken_gradients() else None)
        self._conclude(backward, cause)

    def _conclude(self, backward: Backward, cause: Cause | None) -> None:
        """Report a fault, unless it only continues one."""
        optimizers = backward.optimizers or [self._by_hand]
        is_new = cause is not None and not any(each.is_broken for each in optimizers)
        # A program that catches our error is told again at its next faulty step.
        goes_on = current_policy() is not Policy.ASSERT
        for progress in optimizers:
            progress.is_broken = cause is not None and goes_on
        if cause is not None and is_new:
            report(backward, cause, may_rerun=not goes_on or self._reruns.take())

    def _read_arrived(self) -> None:
        while self._unread and (oldest := self._unread[0]).loss.have_arrived():
            # A broken loss does not wait for its gradients: the weights may still be sound.
            has_all = oldest.gradients is None or oldest.gradients.have_arrived()
            with reading.unobserved():
                if not has_all and not oldest.loss.broken():
                    return
            self._read(self._unread.popleft())

    def _read_the_rest(self) -> None:
        while self._unread and os.getpid() == self._pid:
            self._read(self._unread.popleft())

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        # One that was made before we attached is about to use its first gradients.
        self._optimizers.setdefault(optimizer, Progress(has_gradients=True)).runs_hooks = True
        if self._unread and not _is_capturing():
            self._read_arrived()

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._optimizers[optimizer].count_update()
        self._log.forget_used_notes()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _state_of(parameter: Tensor) -> object:
    """Return a value that changes when a backward pass adds to the parameter's gradient."""
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), gradient._version)
