"""Rebuilds an incident's request as a body for /v1/completions, and makes it smaller."""

from collections.abc import Callable
from typing import Any

from tokensan.tracer.records import Record

Body = dict[str, Any]

# A trace may come from anyone, so it gets to set sampling fields and nothing else.
_PARAMETERS = """temperature top_p top_k min_p seed n max_tokens min_tokens ignore_eos
    presence_penalty frequency_penalty repetition_penalty logprobs prompt_logprobs
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output"""
_CONSTRAINTS = """structured_outputs bad_words allowed_token_ids logit_bias stop stop_token_ids
    regex json_schema ebnf"""
_NEEDED = ("model", "prompt")


def rebuild(request: Record) -> tuple[Body, list[str]]:
    """Return the body for a `faulty_request` record, and the names of what it must leave out."""
    parameters = request.get("parameters") or {}
    values = request.get("constraint_values") or {}
    body: Body = {"prompt": request["prompt_token_ids"]}
    for source, allowed in ((parameters, _PARAMETERS.split()), (values, _CONSTRAINTS.split())):
        body |= {name: source[name] for name in allowed if source.get(name) is not None}
    named = [name for name, value in parameters.items() if value is not None]
    named += map(str, request.get("constraints") or ())
    return body, [name for name in dict.fromkeys(named) if name not in body]


def is_random(body: Body) -> bool:
    return bool(body.get("temperature", 1) != 0 and "seed" not in body)


def shrink(body: Body, is_faulty: Callable[[Body], bool]) -> Body:
    """Return a faulty request from which no field, and neither half of the prompt, can be taken."""
    before = None
    while body != before:  # one field can be needed only because of another
        before = body
        for name in [name for name in body if name not in _NEEDED]:
            without = {key: value for key, value in body.items() if key != name}
            if is_faulty(without):
                body = without
        while half := len(prompt := body["prompt"]) // 2:
            halves = ({**body, "prompt": part} for part in (prompt[half:], prompt[:half]))
            shorter = next(filter(is_faulty, halves), None)
            if shorter is None:
                break
            body = shorter
    return body
