"""Named points in the life of a token id, at the places where vLLM has the same step.

A listener is any object with some of the methods of `Hooks`. It runs on the engine's thread, may
change the tensors and lists that it is handed, and stops the engine if it raises.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from tokensan.engine.batch import Batch
from tokensan.engine.scheduling.request import Output, Request

# Their modules import this one.
Engine: TypeAlias = Any
Scheduler: TypeAlias = Any

_factories: list[Callable[[Engine], object]] = []


def register(factory: Callable[[Engine], object]) -> None:
    """Have every engine built from now on call `factory` for a listener."""
    _factories.append(factory)


def unregister(factory: Callable[[Engine], object]) -> None:
    _factories.remove(factory)


class Hooks:
    """The points, in the order of a step. Rows are in the order of `step_begin`'s ids."""

    def step_begin(self, number: int, request_ids: list[str]) -> None:
        """Called before anything of a step runs."""

    def async_output(self, request_id: str, ids: list[int], fields: dict[str, Any]) -> None:
        """Called with sampled ids that are about to replace placeholders in the token table."""

    def async_drafts(self, request_id: str, ids: list[int]) -> None:
        """Called with drafts about to replace placeholders, for penalties and grammars."""

    def model_inputs(self, batch: Batch) -> None:
        """Called before `batch.input_ids` enter the target. Among drafts, -1 is an empty slot."""

    def model_logits(self, logits: Tensor) -> None:
        """Called with all the rows of logits as the target gave them."""

    def logits(self, logits: Tensor, last: bool) -> None:
        """Called with the logits that verify drafts, if any, then with each request's last row."""

    def recovered(self, ids: Tensor, batch: Batch) -> None:
        """Called with a recovered token for each draft. Only the first rejected one's is used."""

    def sampled(self, ids: Tensor, batch: Batch) -> None:
        """Called with the sampled [requests, width] ids, padded with -1, before they are read."""

    def next_tokens(self, ids: Tensor, batch: Batch) -> None:
        """Called with the token that each request goes on from."""

    def rotation(self, ids: Tensor, ends: Tensor) -> None:
        """Called with the flat inputs of a drafter's first pass."""

    def drafts(self, ids: Tensor) -> None:
        """Called with [requests, drafts] ids from a draft model or head, for the next step."""

    def step_end(self) -> None:
        """Called when all of the step has been launched. It may still be running."""

    def output_ready(self, number: int) -> None:
        """Called when the host has waited for a step's sampled rows, but not for its drafter.

        Where the next step needs those rows, this comes at its start, before `async_output`.
        """

    def before_delivery(self, scheduler: Scheduler) -> None:
        """Called at the last moment at which `scheduler.fail` can hold those rows back."""

    def after_delivery(self, scheduler: Scheduler) -> None:
        """Called when requests have taken their tokens, which no client has seen yet."""

    def release(self, request: Request, finish_reason: str | None) -> None:
        """Called before a running request gives its blocks up, by its end or by a preemption."""

    def outputs(self, outputs: list[Output]) -> None:
        """Called with what is about to go to clients. A listener may hold outputs back."""

    def request_end(self, request: Request, finish_reason: str | None) -> None:
        """Called when a request ends. A step that holds it may still be in flight."""

    def crash(self, error: BaseException) -> None:
        """Called when the engine is dying of `error`."""

    def listen(self, listener: object) -> None:
        for point in POINTS:
            if (method := getattr(listener, point, None)) is not None:
                earlier = vars(self).get(point)
                setattr(self, point, method if earlier is None else _both(earlier, method))

    def listen_to_registered(self, engine: Engine) -> None:
        for factory in _factories:
            self.listen(factory(engine))


POINTS = tuple(name for name in vars(Hooks) if not name.startswith(("_", "listen")))


def _both(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        first(*arguments)
        second(*arguments)

    return call
