"""Examines the step whose loss or gradient is not finite, from the plainest evidence onwards."""

import itertools
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tokensan.probes.pytorch.context import reading, stack
from tokensan.probes.pytorch.context.twins import can_run_unnoticed
from tokensan.probes.pytorch.training import graph, rerun, saved_values, variables
from tokensan.probes.pytorch.training.backward import Backward
from tokensan.probes.pytorch.training.batches import about_rows
from tokensan.probes.pytorch.training.forward import line_of
from tokensan.probes.pytorch.training.graph import Place
from tokensan.probes.pytorch.training.models import (
    about_module,
    model_of,
    models_of,
    named_tensors,
    unwrapped,
)
from tokensan.probes.pytorch.training.tensors import dtype_name, first_broken, is_broken
from tokensan.probes.pytorch.training.weights import broken_weight, named_weights

Fields = dict[str, Any]

_IGNORE_INDEX = -100
_MAX_ROWS = 64
_POLES = ("div", "log", "log10", "log1p", "log2", "pow", "reciprocal", "rsqrt")


class Examination:
    """Each search yields the fields of a record, with its `nan_origin`, if it finds the origin."""

    def __init__(self, backward: Backward, *, may_rerun: bool, is_stopping: bool) -> None:
        self._backward, self._notes = backward, backward.notes
        self._may_rerun, self._is_stopping = may_rerun, is_stopping
        self._has_spread = backward.has_spread()
        self._frames = [] if backward.is_late else self._frames_of_the_program()
        self._models = models_of(self._notes) or self._models_in_variables()
        self._arguments = [each for call in self._notes.calls for each in named_tensors(call)]
        # Masks are too alike to tell one batch from another.
        given = [held.tensor for name, held in self._arguments if "mask" not in name]
        self._batch = [each for each in given if each.dim()]
        operands = backward.operands or graph.operands(backward.nodes, self._notes)
        self._operands = [each for each in operands if each.held.is_unchanged()]

    def of_the_loss(self) -> Fields:
        searches = (
            *(self._ignored_labels(), self._broken_arguments(), self._broken_weights()),
            *(self._run_again(), self._broken_operands(), self._saved_values()),
            self._broken_variables(),
        )
        return next(itertools.chain(*searches), {})

    def of_the_gradients(self) -> Fields:
        searches = self._broken_arguments(), self._broken_weights(), self._tapped_gradients()
        return next(itertools.chain(*searches), {})

    def name_of(self, parameter_id: int) -> str | None:
        weights = itertools.chain(*map(named_weights, self._models))
        return next((name for name, weight in weights if id(weight) == parameter_id), None)

    def about_the_batch(self) -> Fields:
        """Return all the samples of the step's batch."""
        rows = min(len(self._batch[0]), _MAX_ROWS) if self._batch else 0
        return self._samples([*range(rows)])

    def _ignored_labels(self) -> Iterator[Fields]:
        given = [
            (name, held.tensor)
            for name, held in self._arguments
            if "label" in name and bool((held.tensor == _IGNORE_INDEX).all())
        ]
        used = [each for each in self._operands if each.ignore_index is not None]
        ignored = [
            each for each in used if each.held.tensor.unique().tolist() == [each.ignore_index]
        ]
        if ignored or (given and not used):  # compiled and fused losses show no labels
            place = self._about(ignored[0].place) if ignored else {}
            index = ignored[0].ignore_index if ignored else _IGNORE_INDEX
            origin = _origin("labels_ignored", **place, ignore_index=index)
            yield origin | {"argument": given[0][0] if given else None}

    def _broken_arguments(self) -> Iterator[Fields]:
        for name, held in self._arguments:
            if held.is_data and is_broken(held.tensor, may_mask="mask" in name):
                variable = variables.holder_of(held.tensor, self._frames)
                yield self._input(held.tensor, variable) | {"argument": name}

    def _broken_weights(self) -> Iterator[Fields]:
        if self._backward.first_weights is not None:
            names, sums = self._backward.first_weights
            for place in sums.broken():
                yield _origin("weight", parameter=names[place])
        for model in self._models:
            if (found := broken_weight(model, frozen_only=self._has_spread)) is not None:
                name, weight = found
                yield _origin(
                    "weight",
                    parameter=name,
                    dtype=dtype_name(weight),
                    is_buffer=type(weight) is not nn.Parameter,
                    is_trained=weight.requires_grad,
                )

    def _run_again(self) -> Iterator[Fields]:
        for call in self._notes.calls if self._may_rerun and not self._has_spread else ():
            if (model := model_of(call)) is None or not rerun.is_whole(model):
                continue
            if any(is_broken(held.tensor, may_mask=True) for _, held in named_tensors(call)):
                continue
            may_run = self._is_stopping or can_run_unnoticed(model)
            if may_run and (birth := rerun.find_birth(model, call)) is not None:
                place = Place(birth.operation, birth.module_id, None)
                yield self._made(place, birth.output, birth.is_masked)

    def _broken_operands(self) -> Iterator[Fields]:
        for operand in self._operands:
            if is_broken(tensor := operand.held.tensor):
                variable = variables.holder_of(tensor, self._frames)
                variable = variable or self._operand_at(operand.place.line)
                yield self._input(tensor, variable, operand.place)

    def _saved_values(self) -> Iterator[Fields]:
        nodes = self._backward.nodes
        if (birth := saved_values.find_birth(nodes) if nodes else None) is None:
            return
        for node in (*birth.before, birth.node):  # `x - y` saves neither operand
            if (variable := self._operand_at(line_of(node))) is not None:
                yield self._input(variable.tensor, variable, Place.of(node, self._notes))
        place = Place.of(birth.node, self._notes)
        if place.line is None and place.module_id is None:
            yield from self._broken_variables()
        if not place.operation.startswith(("Compiled", "Checkpoint")):
            yield self._made(place, birth.output, birth.is_masked, is_exact=birth.is_exact)

    def _broken_variables(self) -> Iterator[Fields]:
        for variable in variables.broken_variables(self._frames):
            if variable.tensor.dim() and variable.tensor.isnan().any():  # `best = inf` is no fault
                yield self._input(variable.tensor, variable)

    def _tapped_gradients(self) -> Iterator[Fields]:
        for tap in self._backward.taps:
            broken = [*filter(is_broken, tap.leaving)]
            if broken and not any(map(is_broken, tap.entering)):
                origin = _origin("operation", **self._about(tap.place), phase="backward")
                yield origin | self._row_of(broken[0])

    def _input(
        self, tensor: Tensor, variable: variables.Variable | None, use: Place | None = None
    ) -> Fields:
        found: Fields = {"used_at": use and use.line}
        if use is not None and use.module_id is not None:
            found |= about_module(self._models, use.module_id)
        tensors = [tensor]
        if variable is not None:
            variable, source = variables.trace_back(variable, self._frames)
            found, tensors = found | source, [variable.tensor, tensor]
        fields = _origin("input", **found, dtype=dtype_name(tensors[0]))
        if not tensors[0].dim():
            return fields
        broken = ~tensors[0].isfinite().reshape(len(tensors[0]), -1).all(1)
        row = first_broken(tensors[0])[0]
        fields |= {"row": row, "broken_rows": int(broken.sum()), "rows": len(broken)}
        return fields | self._samples([row], tensors[0])

    def _made(
        self, place: Place, output: Tensor | None, is_masked: bool, *, is_exact: bool = True
    ) -> Fields:
        found: Fields = self._about(place) | {"is_exact": is_exact}
        if output is None:
            return _origin("operation", **found)
        at = first_broken(output)
        mask = self._mask_that_hides(at) if "softmax" in place.operation else None
        is_infinite = bool(output[at].isinf()) and place.operation not in _POLES
        kind = "masked_row" if is_masked or mask else "overflow" if is_infinite else "operation"
        origin = _origin(kind, **found, dtype=dtype_name(output), mask=mask)
        return origin | self._row_of(output)

    def _mask_that_hides(self, at: tuple[int, ...]) -> str | None:
        """Return the padding mask that hides the query `at`, and every position before it."""
        for name, held in self._arguments if len(at) > 2 else ():
            mask, row, query = held.tensor, at[0], at[-2]
            if "mask" in name and mask.dim() == 2 and row < len(mask) and query < mask.shape[1]:
                marks_padding = "padding" in name  # as in `nn.MultiheadAttention`
                if bool(((mask[row, : query + 1] != 0) == marks_padding).all()):
                    return name
        return None

    def _row_of(self, tensor: Tensor) -> Fields:
        """Return the row and sample of the first broken value, if `tensor` has the batch's rows."""
        if not self._batch or not tensor.dim():
            return {}
        shape, row = self._batch[0].shape, first_broken(tensor)[0]
        if len(tensor) == shape[:2].numel() != shape[0] and tensor.dim() <= 2:
            row //= shape[1]  # one row for each token
        elif len(tensor) != shape[0]:
            return {}
        return {"row": row} | self._samples([row])

    def _samples(self, rows: list[int], tensor: Tensor | None = None) -> Fields:
        batch = self._batch if tensor is None else [tensor, *self._batch]
        return about_rows([each for each in batch if len(each) == len(batch[0])], rows)

    def _about(self, place: Place) -> Fields:
        module = about_module(self._models, place.module_id)
        return {"operation": place.operation, "line": place.line, **module}

    def _operand_at(self, line: str | None) -> variables.Variable | None:
        if line is None or (frame := self._notes.frames.get(line)) is None:
            return None
        number = int(line.rpartition(" in ")[0].rpartition(":")[2])
        return variables.broken_operand(frame, number)

    def _frames_of_the_program(self) -> stack.Stack:
        """Return the frames that computed the loss and those that are running, innermost first."""
        kept = self._notes.frames.values()
        chains = [stack.current_stack(), *([*traceback.walk_stack(each)] for each in kept)]
        depths = {each: len(chain) - at for chain in chains for at, each in enumerate(chain)}
        frames = stack.outside_pytorch(sorted(depths, key=depths.__getitem__, reverse=True))
        return [each for each in frames if each[0] in kept or not stack.is_library(each[0])]

    def _models_in_variables(self) -> list[nn.Module]:
        """Return the models in the program's variables that this step trains, the largest first."""
        trained = {*map(id, graph.leaves(self._backward.nodes)), *self._backward.parameter_ids}
        values = [each for frame, _ in self._frames for each in frame.f_locals.values()]
        models = [unwrapped(each) for each in values if stack.is_module(each)]
        models = [m for m in models if any(id(each) in trained for _, each in named_weights(m))]
        return sorted(models, key=lambda model: -len([*reading.submodules(model)]))


def _origin(kind: str, phase: str = "forward", **found: Any) -> Fields:
    known = {name: value for name, value in found.items() if value is not None}
    return {"nan_origin": {"kind": kind, "phase": phase, "module": None, "line": None} | known}
