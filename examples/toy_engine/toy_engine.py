"""The smallest batching engine with a real engine's flaw: one request can end them all."""

from dataclasses import dataclass, field

import torch


@dataclass
class Job:
    prompt: list[int]
    banned: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    error: str | None = None


class Engine:
    vocab_size, max_jobs, max_tokens = 32, 8, 4

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(self.vocab_size, 8)
        self.head = torch.nn.Linear(8, self.vocab_size)
        self.running: dict[str, Job] = {}

    @torch.no_grad()
    def step(self) -> None:
        names, jobs = zip(*list(self.running.items())[: self.max_jobs], strict=True)
        last_ids = torch.tensor([(job.prompt + job.output)[-1] for job in jobs])
        logits = self.forward(last_ids)
        for row, job in enumerate(jobs):
            logits[row, job.banned] = -torch.inf
        self.deliver(names, self.sample(logits).tolist())

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.embed(input_ids))

    def sample(self, logits: torch.Tensor) -> torch.Tensor:
        """Each row's median token. A row with every token banned gives the id `vocab_size`."""
        return self.vocab_size - (logits.softmax(-1).cumsum(-1) >= 0.5).sum(-1)

    def deliver(self, names: tuple[str, ...], tokens: list[int]) -> None:
        for name, token in zip(names, tokens, strict=True):
            if job := self.running.get(name):
                job.output.append(token)
                if len(job.output) == self.max_tokens:
                    del self.running[name]


def main() -> None:
    engine = Engine()
    jobs = {"plain": Job([1, 2]), "impossible": Job([3], banned=list(range(engine.vocab_size)))}
    engine.running.update(jobs)
    while engine.running:
        engine.step()
    for name, job in jobs.items():
        print(name, job.error or job.output)
