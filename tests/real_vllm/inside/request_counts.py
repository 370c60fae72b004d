"""Runs in a rig: compares what vLLM's loggers are told of requests with what it holds."""

from collections import Counter

KINDS = ("running", "waiting", "skipped_waiting", "preempted")
_told, _of_clients, _hidden = [], [], Counter()


def watch(llm):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    make_stats, preempt, preempted = scheduler.make_stats, scheduler._preempt_request, []

    def kind_of(request):
        if request in scheduler.deferred_waiting:
            return "skipped_waiting"
        return "running" if request in scheduler.running else "waiting"

    def note_preemption(request, *args, **kwargs):
        preempted.append((request, "preempted"))
        return preempt(request, *args, **kwargs)

    def note_step(*args, **kwargs):
        held = [each for each in scheduler.requests.values() if not each.is_finished()]
        _of_clients.append(dict.fromkeys(KINDS, 0))
        for request, kind in [*((each, kind_of(each)) for each in held), *preempted]:
            (_hidden if request.request_id.startswith("tokensan") else _of_clients[-1])[kind] += 1
        preempted.clear()
        _told.append(make_stats(*args, **kwargs))
        return _told[-1]

    scheduler.make_stats, scheduler._preempt_request = note_step, note_preemption


def seen(llm):
    """For each step the statistics and the clients' requests, and the hidden requests' kinds."""
    told = [{kind: getattr(stats, f"num_{kind}_reqs") for kind in KINDS} for stats in _told]
    return told, _of_clients, set(_hidden)
