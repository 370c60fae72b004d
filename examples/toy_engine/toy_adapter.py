"""Guards `toy_engine`, which it never imports."""

from tokensan.probes import Adapter, Call, Event, Probe, Scheduler, Site, Step, current_step

INPUTS = Site(Event.MODEL_INPUTS, "Engine.forward")
SAMPLER = Site(Event.SAMPLER_OUTPUT, "Engine.sample")


class Jobs(Scheduler):
    def __init__(self, engine: object) -> None:
        self.running = engine.running

    def is_running(self, name: str) -> bool:
        return name in self.running

    def fail(self, name: str, reason: str) -> None:
        self.running.pop(name).error = reason


def start(call: Call) -> None:
    engine = call["self"]
    sizes = {"max_requests": engine.max_jobs, "vocab_size": engine.vocab_size}
    engine.guard = ADAPTER.session(engine, "cpu", **sizes)


def step(call: Call) -> Step:
    return call["self"].guard.step(list(call["self"].running)[: call["self"].max_jobs])


def inputs(call: Call) -> None:
    current_step().check_inputs(INPUTS, call["input_ids"], call["self"].vocab_size)


def sampled(call: Call) -> None:
    current_step().scan_logits(call["logits"])
    current_step().check_sampled(SAMPLER, call.result, call["self"].vocab_size)


def delivery(call: Call) -> object:
    return call["self"].guard.delivery()


PROBES = [
    Probe("start-up", "toy_engine", "Engine.__init__", after=start, essential=True),
    Probe("step", "toy_engine", "Engine.step", around=step, essential=True),
    Probe("model inputs", "toy_engine", "Engine.forward", ("input_ids",), before=inputs),
    Probe("sampler output", "toy_engine", "Engine.sample", ("logits",), after=sampled),
    Probe("delivery", "toy_engine", "Engine.deliver", around=delivery, essential=True),
]
ADAPTER = Adapter("the toy engine", PROBES, scheduler=Jobs)
