"""`tokensan replay`: sends an incident's request again, and says whether the fault came back."""

import json
import sys

import click

from tokensan.cli.replay import bodies
from tokensan.cli.replay.bodies import Body
from tokensan.cli.replay.client import Answer, Result, Server, ServerError
from tokensan.cli.traces import Refusal, load_trace, note
from tokensan.tracer.read.incidents import Incident, Trace
from tokensan.tracer.records import Cause, Outcome, Record
from tokensan.tracer.report import narrative
from tokensan.tracer.text import counted, printable

_RANDOM_ATTEMPTS = 3  # for a request that samples with no seed


@click.command()
@click.argument("path")
@click.option("--url", required=True, metavar="URL", help="A server guarded with policy drop.")
@click.option("--shrink", is_flag=True, help="Print the smallest request that is still faulty.")
@click.option("--request", metavar="ID", help="Which request. Default: the oldest.")
@click.option("--check", is_flag=True, help="Exit 1 if the fault comes back.")
@click.option("--api-key", envvar="VLLM_API_KEY", metavar="KEY", help="[VLLM_API_KEY]")
def replay(
    path: str, url: str, shrink: bool, request: str | None, check: bool, api_key: str | None
) -> None:
    """Send the request of an incident in PATH again, and say whether the fault came back.

    The trace must have been made with TOKENSAN_RECORD_IDS=1. The request may well crash a server
    that is not guarded. Exits 2 if there is no answer to the question.
    """
    try:
        server = Server(url, api_key)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--url") from None
    incident, recorded = _choose(load_trace([path]), request)
    body, lost = bodies.rebuild(recorded)
    if lost:
        note(f"going without {printable(', '.join(lost))}, which a replay cannot send")
    try:
        body = {"model": _served_name(server, recorded), **body}
    except ServerError as error:
        raise Refusal(str(error)) from None
    if not server.is_healthy():
        raise Refusal(f"{server.url} is not healthy; nothing was sent")

    click.echo(f"{narrative.subject(incident)}: {narrative.what_happened(incident)}")
    answer = _attempt(server, body)
    if answer.result is Result.REFUSED:
        raise Refusal(f"{server.url} did not run the request ({answer.detail})")
    if answer.result is Result.CLEAN:
        click.echo(f"the fault did not come back ({answer.detail})")
        for reason in _blind_spots(incident, body):
            click.echo(f"  {reason}")
        return
    if answer.result is Result.SERVER_DOWN:
        click.echo(f"the fault came back, and the server went down ({answer.detail})")
        if shrink:
            raise Refusal("--shrink needs a server that survives: run it under `tokensan run`")
    else:
        click.echo(f"the fault came back, and the server is still healthy ({answer.detail})")
        if shrink:
            _shrink(server, body)
    sys.exit(int(check))


def _choose(trace: Trace, name: str | None) -> tuple[Incident, Record]:
    chosen, of_calls, of_requests = None, 0, 0
    for incident in trace:
        if incident.is_notice or (name is not None and not incident.concerns(name)):
            continue
        of_calls += incident.request_id is None
        of_requests += incident.request_id is not None
        if chosen is None and incident.request and incident.request.get("prompt_token_ids"):
            chosen = incident, incident.request
    if chosen is not None:
        if of_requests > 1:
            note(f"taking the oldest of {of_requests:,} incidents; --request ID picks another")
        return chosen
    if of_requests:
        raise Refusal(
            "the trace does not hold the request's prompt. Replay needs the trace folder (not a "
            "log) of a server that ran with TOKENSAN_RECORD_IDS=1"
        )
    if of_calls:
        raise Refusal("the trace's incidents belong to no request, so there is none to send")
    raise Refusal("the trace has no incident" + (f" for request {printable(name)}" if name else ""))


def _served_name(server: Server, recorded: Record) -> str:
    models = server.models()
    lora, model = recorded.get("lora"), recorded.get("model")
    if isinstance(lora, str) and lora in models:
        return lora
    if lora:
        note(f"going without the LoRA {printable(lora)}, which the server does not have")
    for name, root in models.items():
        if model is not None and model in (name, root):
            return name
    first = next(iter(models))
    if model is not None:
        note(f"the trace is of {printable(model)}; asking for {printable(first)} in its place")
    return first


def _attempt(server: Server, body: Body) -> Answer:
    for _ in range(_RANDOM_ATTEMPTS if bodies.is_random(body) else 1):
        answer = server.send(body)
        if answer.result is not Result.CLEAN:
            break
    return answer


def _blind_spots(incident: Incident, body: Body) -> list[str]:
    reasons = ["a client sees a fault only if the request fails; the server's trace shows the rest"]
    if incident.outcome == Outcome.CONTINUED:
        reasons.append("the recorded fault did not fail its request either")
    if bodies.is_random(body):
        reasons.append(f"the request samples with no seed, and was sent {_RANDOM_ATTEMPTS} times")
    if "bad_words" in body:
        reasons.append("vLLM's /v1/completions ignores bad_words in 0.17.1 and 0.24.0")
    if incident.cause == Cause.MULTIMODAL_MARKER:
        reasons.append("a trace holds no images or audio, so none were sent")
    if incident.cause in (Cause.PLACEHOLDER_LEAK, Cause.GARBAGE_VALUE):
        reasons.append("this kind of fault often needs other requests in the batch")
    return reasons


def _shrink(server: Server, body: Body) -> None:
    def is_faulty(candidate: Body) -> bool:
        answer = _attempt(server, candidate)
        if answer.result is Result.SERVER_DOWN:
            raise Refusal(f"the server went down on this request: {json.dumps(candidate)}")
        return answer.result is Result.FAULT

    smallest = bodies.shrink(body, is_faulty)
    tokens = counted(len(smallest["prompt"]), "token")
    click.echo(
        f"the smallest faulty request has {len(smallest) - 2} of {len(body) - 2} parameters, "
        f"and a prompt of {tokens} (from {len(body['prompt']):,}):"
    )
    click.echo(json.dumps(smallest))
