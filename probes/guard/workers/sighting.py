"""A finding together with what its step and its engine know of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokensan.kernels.guard.board import FROM_THE_MODEL, STALE, Finding, Health
from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.guard.sites import Request, Site
from tokensan.probes.guard.workers.step_state import StepState
from tokensan.tracer.parameters import extreme_bias
from tokensan.tracer.text import shortened

FindRequest = Callable[[str], Request | None]


@dataclass
class Sighting:
    """The defaults claim nothing. They stay where an adapter's callback has failed."""

    step: StepState
    site: Site
    finding: Finding
    request_id: str | None
    fields: dict[str, Any]  # that the check gave for the record
    from_model: bool = False  # the row was broken before any sampling parameter was applied
    is_discarded: bool = False  # nobody will read what this row samples
    drafts: int = 0  # of the request, in this step
    request: Request | None = None
    client_id: str | None = None
    prompt: tuple[int, ...] = ()
    prompt_length: int | None = None
    details: dict[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, object] = field(default_factory=dict)  # of the request's sampling

    def __post_init__(self) -> None:
        if self.finding.health >= Health.MODEL_INFINITE:
            self.finding = self.finding._replace(health=self.finding.health - FROM_THE_MODEL)
            self.from_model = True
        with dispensable("the batch of a step"):
            self._read_batch()
        if self.finding.drafts >= 0:
            self.drafts = self.finding.drafts

    @property
    def is_in_padding(self) -> bool:
        if self.request_id is not None or self.step.is_call:
            return False
        owned_rows = self.finding.owned_rows
        return self.step.number is None or owned_rows == STALE or 0 < owned_rows <= self.finding.row

    def read_request(self, find: FindRequest) -> None:
        if self.request_id is None:
            return
        self.client_id = shortened(str(self.request_id))
        if not (request := find(self.request_id)):
            return
        self.request = request
        with dispensable("the prompt of a request"):
            self.client_id = shortened(str(request.client_id))
            self.prompt_length = int(request.prompt_length)
            self.prompt = () if request.prompt is None else tuple(map(int, request.prompt))
        with dispensable("the description of a request"):
            self.details = dict(request.details())
            if bias := extreme_bias(self.details.get("constraint_values", {}).get("logit_bias")):
                self.details["parameters"] = {**self.details.get("parameters", {}), **bias}
            parameters = self.details.get("parameters", {}).items()
            self.parameters = {k: v for k, v in parameters if isinstance(v, int | float | str)}

    def _read_batch(self) -> None:
        step, finding = self.step, self.finding
        if self.request_id is None and not step.is_call:
            request_ids = list(step.own_rows.get(self.site[:2], step.batch.request_ids))
            if finding.row < min(finding.owned_rows, len(request_ids)):
                self.request_id = request_ids[finding.row]
            elif len(request_ids) == 1 and not finding.owned_rows:
                self.request_id = request_ids[0]
        self.is_discarded = step.batch.is_discarded(finding.row)
        self.drafts = len(step.batch.drafts.get(self.request_id or "", ()))
