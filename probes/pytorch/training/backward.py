"""What is kept of one backward pass until its loss and gradients are known to be finite."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tokensan.probes.pytorch.context import reading, stack
from tokensan.probes.pytorch.training.forward import Notes
from tokensan.probes.pytorch.training.graph import GradientTap, Node, Operand
from tokensan.probes.pytorch.training.tensors import Sums
from tokensan.tracer.write.processors import stack_lines

# A `GradScaler` halves its scale at each overflow. Below this, the scale is not what overflows.
_COLLAPSED_SCALE = 2.0**-10


@dataclass(eq=False)
class Progress:
    """How far one optimizer has come."""

    updates: int = 0
    has_gradients: bool = False  # that no update has used yet
    is_broken: bool = False  # its fault is reported, and no pass has been finite since
    runs_hooks: bool = False  # a compiled optimizer does not
    version: int | None = None  # of its first parameter, by which its updates then show

    def count_update(self) -> None:
        self.updates += self.has_gradients
        self.has_gradients = False


class Caller(NamedTuple):
    line: str | None
    stack: list[str]
    trainer_step: int | None  # a `Trainer` also counts the steps before a checkpoint

    @staticmethod
    def here() -> "Caller":
        frames, step = stack.current_stack(), None
        for frame, _ in frames:
            if stack.module_name(frame) == "transformers.trainer":
                state = reading.attribute(frame.f_locals.get("self"), "state")
                step = reading.number(reading.attribute(state, "global_step"))
                break
        lines = stack_lines(frames[::-1])
        return Caller(stack.caller(frames), lines, None if step is None else step + 1)


@dataclass(eq=False)
class Backward:
    notes: Notes
    loss: Sums
    scale: Sums | None  # of a `GradScaler`
    is_late: bool  # its sums are read once they have arrived from the GPU
    updates_before: dict[Progress, int]
    # Each optimizer's parameters and the state of their gradients, until the pass has ended.
    candidates: dict[Progress, list[tuple[Tensor, object]]]
    taps: list[GradientTap]
    nodes: list[Node] = field(default_factory=list)  # only while a broken loss is examined
    operands: list[Operand] = field(default_factory=list)
    caller: Caller | None = None
    first_weights: tuple[list[str], Sums] | None = None  # as they were before the first update
    optimizers: list[Progress] = field(default_factory=list)  # whose parameters got gradients
    # The parameter of each of `gradients`. The last pass must not keep its model on the GPU.
    parameter_ids: list[int] = field(default_factory=list)
    gradients: Sums | None = None

    def step(self) -> int:
        """Return the number of the optimizer step that this pass belongs to, from 1."""
        if self.caller is not None and self.caller.trainer_step is not None:
            return self.caller.trainer_step
        return 1 + min((self.updates_before[each] for each in self.optimizers), default=0)

    def broken_gradients(self) -> list[int]:
        """Return the ids of the parameters with a broken gradient, unless scaling explains it."""
        broken = [] if self.gradients is None else self.gradients.broken()
        if broken and self.scale is not None and self.scale.read()[0] >= _COLLAPSED_SCALE:
            return []
        return [*dict.fromkeys(self.parameter_ids[at] for at in broken)]

    def has_spread(self) -> bool:
        """Return whether an optimizer has already used broken gradients of this pass."""
        was_used = any(each.updates > self.updates_before[each] for each in self.optimizers)
        return was_used and self.scale is None and bool(self.broken_gradients())
