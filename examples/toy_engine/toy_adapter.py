"""Guards `toy_engine`. It is handed that module, and never imports it."""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tokensan import probes
from tokensan.probes import Batch, Event, Ledger, Policy, Probe, Request, Rows, Sampled, Site

INPUTS = Site(Event.MODEL_INPUTS, "Engine.forward")
SAMPLER = Site(Event.SAMPLER_OUTPUT, "Engine.sample")
CPU = torch.device("cpu")


class Adapter:
    """One engine's link to the guard. Its last four methods are what the ledger asks for."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.guard = probes.the_guard()
        self.ledger = Ledger()
        self.numbers = itertools.count()
        self.found = probes.coverage(PROBES)
        self.guard.adapt(
            CPU,
            max_requests=engine.max_jobs,
            vocab_size=engine.vocab_size,
            find_request=self.find_request,
        )
        probes.announce("the toy engine", self.found)

    def find_request(self, name: str) -> Request | None:
        job = self.engine.running.get(name)
        return job and Request(name, job.prompt, len(job.prompt))

    def begin(self, call: Any) -> None:
        # An id is repaired only if its request can then be failed.
        policy = probes.current_policy() if self.found.can_repair else Policy.TRACE
        self.step = self.guard.begin(next(self.numbers), policy, CPU)
        self.step.batch = Batch(list(self.engine.running)[: self.engine.max_jobs])

    def check_inputs(self, call: Any) -> None:
        ids = call["input_ids"]
        one_each = Rows(ends=torch.arange(1, len(ids) + 1))
        self.step.check_inputs(INPUTS, ids, self.engine.vocab_size, one_each)

    def check_sampled(self, call: Any) -> None:
        self.step.scan_logits(call["logits"])
        self.step.check_sampled(SAMPLER, call.result[:, None], self.engine.vocab_size, Sampled())

    def before_delivery(self, call: Any) -> None:
        self.guard.leave()
        self.ledger.before_delivery(self.guard.collect(self.step), self)

    def after_delivery(self, call: Any) -> None:
        self.ledger.after_delivery(self)

    def crashed(self, call: Any) -> None:
        self.guard.leave()
        self.guard.crashed(call.result)

    def is_running(self, name: str) -> bool:
        return name in self.engine.running

    def delivered(self, name: str) -> int:
        return 1

    def evict(self, name: str) -> None:
        """This engine has no prefix cache."""

    def fail(self, name: str, reason: str) -> None:
        self.engine.running.pop(name).error = reason


def start(call: Any) -> None:
    call["self"].adapter = Adapter(call["self"])


def site(
    name: str, path: str, arguments: tuple[str, ...] = (), essential: bool = False, **hooks: Any
) -> Probe:
    """A probe whose hooks are methods of the engine's `Adapter`."""
    bound = {when: _bound(method) for when, method in hooks.items()}
    return Probe(name, "toy_engine", path, arguments, essential=essential, **bound)


def _bound(method: Callable[[Adapter, Any], None]) -> Any:
    return lambda call: method(call["self"].adapter, call)


PROBES = [
    Probe("start-up", "toy_engine", "Engine.__init__", after=start, essential=True),
    site("step", "Engine.step", essential=True, before=Adapter.begin, failed=Adapter.crashed),
    site("model inputs", "Engine.forward", ("input_ids",), before=Adapter.check_inputs),
    site("sampler output", "Engine.sample", ("logits",), after=Adapter.check_sampled),
    site(
        "delivery",
        "Engine.deliver",
        essential=True,
        before=Adapter.before_delivery,
        after=Adapter.after_delivery,
    ),
]


def attach_to(module: ModuleType) -> None:
    probes.attach(PROBES, module)
