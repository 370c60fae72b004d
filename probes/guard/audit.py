"""Finds the sites whose probes attached but do not run, by watching an engine's first steps.

A subclass can pass by a probed method, and a model or a CUDA graph can pass by its embedding layer.
Lookups mark themselves from the device, so a replayed graph gives evidence too.
"""

from collections.abc import Iterable

from tokensan.probes.guard.session import Guard
from tokensan.probes.guard.sites import Site
from tokensan.probes.guard.step import Step
from tokensan.tracer.records import Event

INPUTS, EMBEDDING, LOGITS = "model inputs", "embedding", "logits"
SAMPLED, OUTPUT = "sampler output", "step output"
ROTATION, DRAFTER_EMBEDDING, DRAFTS = "drafter rotation", "drafter's embedding", "draft output"

WATCHED_STEPS = 3
# Decode steps replay other graphs than the rest, so those are the ones to watch. A server that has
# none for this many steps is judged by what it has, and again if it ever decodes.
PATIENCE_STEPS = 16

_NAMES: dict[tuple[str, bool], str] = {
    (Event.MODEL_INPUTS, False): INPUTS,
    (Event.EMBEDDING, False): EMBEDDING,
    (Event.SAMPLER_OUTPUT, False): SAMPLED,
    (Event.ROTATION, True): ROTATION,
    (Event.EMBEDDING, True): DRAFTER_EMBEDDING,
    (Event.DRAFT_OUTPUT, True): DRAFTS,
}


class Audit:
    def __init__(self, guard: Guard, *, decodes: bool) -> None:
        """`decodes` is false for a pooling model, whose steps are all prefills."""
        self.is_open = True
        self.proven: set[str] = set()  # sites that ran in decode steps
        self.missing: set[str] = set()
        self._guard = guard
        self._decodes = decodes
        self._patience: float = PATIENCE_STEPS if decodes else 0
        self._steps: list[Step] = []
        self._expected: set[str] = set()
        self._all_decodes = True
        self._steps_to_wait = 0

    def wants(self, is_decode: bool) -> bool:
        """Return whether the step that is about to begin is to be watched."""
        self._patience -= 1
        wanted = len(self._steps) < WATCHED_STEPS and (is_decode or self._patience < 0)
        self._all_decodes &= is_decode or not wanted
        return wanted

    def watch(self, step: Step) -> None:
        self._steps.append(step)
        self._steps_to_wait = self._guard.step_buffers

    def expect(self, names: Iterable[str]) -> None:
        """Note sites that the watched step has to pass."""
        self._expected.update(names)

    def judge(self) -> list[str]:
        """Return the sites that are newly found not to run. To be called before each step.

        The device has finished a step by the time its buffer is used again, so this never syncs.
        """
        self._steps_to_wait -= 1
        if len(self._steps) < WATCHED_STEPS or self._steps_to_wait > 0:
            return []
        ran = {_name(site) for site in self._guard.take_lookups()}
        for step in self._steps:
            ran.update(_name(site) for site in step.ran if site.table is None)
            ran.update([LOGITS] * (step.logits_width > 0), [OUTPUT] * step.is_collected)
        news = sorted(self._expected - ran - self.missing)
        self.missing.update(news)
        if self._all_decodes:
            self.proven = self._expected - self.missing
        self.is_open = self._decodes and not self._all_decodes
        self._steps, self._expected, self._all_decodes = [], set(), True
        self._patience = float("inf")
        return news


def _name(site: Site) -> str | None:
    is_position_table = site.table is not None and site.table.positional
    return None if is_position_table else _NAMES.get((site.event, site.drafter))
