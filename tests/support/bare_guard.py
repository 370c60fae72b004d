"""A guard in this process with no engine around it, for tests that play the adapter."""

import contextlib
import os
from unittest import mock

import torch

from tests.support.wrapped import stored
from tokensan.probes import Batch, Event, Index, Policy, Request, Sampled, Session, Site, Stamp
from tokensan.probes.guard.sites import Table
from tokensan.tracer.settings import settings

V = 10
INPUTS = Site(Event.MODEL_INPUTS, "inputs")
TOKENS = Site(Event.EMBEDDING, "embed", table=Table("embed_tokens", stored_rows=12))
POSITIONS = Site(Event.EMBEDDING, "embed", table=Table("wpe"), index=Index.POSITION)
RECOVERED = Site(Event.RECOVERED, "recover")
SAMPLED = Site(Event.SAMPLER_OUTPUT, "sample")
ROTATION = Site(Event.ROTATION, "rotate", drafter=True)
DRAFTS = Site(Event.DRAFT_OUTPUT, "propose", drafter=True)


@contextlib.contextmanager
def configured(folder, **variables):
    named = {f"TOKENSAN_{name.upper()}": str(value) for name, value in variables.items()}
    with mock.patch.dict(os.environ, TOKENSAN_TRACE_DIR=str(folder), **named):
        settings.cache_clear()
        yield
    settings.cache_clear()


class BareGuard:
    def __init__(self, folder, device="cpu", max_requests=8):
        self.folder = folder
        self.device = torch.empty(0, device=device).device
        self.prompts = {}
        self.steps = 0
        self.guard = Session(
            device,
            max_requests=max_requests,
            vocab_size=V,
            find_request=lambda name: self.find(name),
        )

    def find(self, request_id):
        prompt = self.prompts.get(request_id, [1, 2])
        return Request(f"client-{request_id}", prompt, len(prompt))

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def begin(self, request_ids, policy=Policy.DROP, is_decode=None, **batch):
        self.steps += 1
        step = self.guard.step(stamp=Stamp(self.steps, policy), is_decode=is_decode)
        step.findings.on(self.device).enter(step)
        step.batch = Batch(request_ids, **batch)
        return step

    def sample(self, step, rows, **sampled):
        ids = self.tensor(rows)
        step.check_sampled(SAMPLED, ids, V, Sampled(**sampled))
        return ids

    def collect(self, step):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return self.guard.collect(step)

    def records(self, event=None):
        return stored(self.folder, event)
