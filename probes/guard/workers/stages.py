"""Finds the probes that attached but do not run, by watching an engine's first steps.

A subclass can pass by a probed method, and a model or a CUDA graph can pass by its embedding layer.
Lookups mark themselves from the device, so a replayed graph gives evidence too.
"""

from tokensan.probes.guard.sites import Index, Role, Site
from tokensan.probes.guard.workers.findings import Findings
from tokensan.probes.guard.workers.step import Step
from tokensan.tracer.records import Name
from tokensan.tracer.settings import settings

WATCHED_STEPS = 3
# Decode steps replay other graphs than the rest, so those are the ones to watch. A server that has
# none for this many steps is judged by what it has, and again if it ever decodes.
PATIENCE_STEPS = 16


class Stage(Name):
    """The parts of a step that can be watched."""

    INPUTS = "model inputs"
    EMBEDDING = "embedding"
    LOGITS = "logits"
    SAMPLED = "sampler output"
    OUTPUT = "step output"
    ROTATION = "drafter rotation"
    DRAFTER_EMBEDDING = "drafter's embedding"
    DRAFTS = "draft output"


class StageWatch:
    def __init__(self, findings: Findings, step_buffers: int, *, decodes: bool) -> None:
        """`decodes` is false for a pooling model, whose steps are all prefills."""
        self.is_open = True
        self.proven: set[str] = set()  # stages that ran in decode steps
        self.missing: set[str] = set()
        self._findings = findings
        self._step_buffers = step_buffers
        self._decodes = decodes
        self._patience: float = PATIENCE_STEPS if decodes else 0
        self._steps: list[Step] = []
        self._all_decodes = True
        self._steps_to_wait = 0

    def consider(self, step: Step, is_decode: bool) -> None:
        """Watch a step that is about to begin, if more evidence is needed."""
        self._patience -= 1
        if self.is_open and len(self._steps) < WATCHED_STEPS and (is_decode or self._patience < 0):
            step.watched = True
            self._all_decodes &= is_decode
            self._steps.append(step)
            self._steps_to_wait = self._step_buffers

    def judge(self) -> list[str]:
        """Return the stages that are newly found not to run. To be called before each step.

        The device has finished a step by the time its buffer is used again, so this never syncs.
        """
        self._steps_to_wait -= 1
        if len(self._steps) < WATCHED_STEPS or self._steps_to_wait > 0:
            return []
        boards = [device.board for device in self._findings.devices.values()]
        numbers = [number for board in boards for number in board.take_lookups()]
        numbers += [number for step in self._steps for number in step.ran]
        ran = {_stage(self._findings.sites[number]) for number in numbers}
        if any(step.logits_width for step in self._steps) or not settings().logits:
            ran.add(Stage.LOGITS)
        if any(step.is_collected for step in self._steps):
            ran.add(Stage.OUTPUT)
        expected = {stage for step in self._steps for stage in step.expected}
        news = sorted(expected - ran - self.missing)
        self.missing.update(news)
        if self._all_decodes:
            self.proven = expected - self.missing
        self.is_open = self._decodes and not self._all_decodes
        self._steps, self._all_decodes, self._patience = [], True, float("inf")
        return news


def _stage(site: Site) -> str | None:
    if site.role is Role.INPUT and site.index is Index.TOKEN:
        if site.table is None:
            return Stage.ROTATION if site.drafter else Stage.INPUTS
        return Stage.DRAFTER_EMBEDDING if site.drafter else Stage.EMBEDDING
    return {Role.SAMPLED: Stage.SAMPLED, Role.DRAFT: Stage.DRAFTS}.get(site.role or Role.PROMPT)
