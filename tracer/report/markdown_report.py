"""A bug report for upstream, from the trace alone.

Whatever comes from the trace stands in a code span or block. Prompts, the contents of
constraints, request ids, host names and folders are left out, even where the trace has them.
"""

from tokensan.tracer.read.history import Run
from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.report import narrative
from tokensan.tracer.report.facts import Facts
from tokensan.tracer.report.overview import Overview
from tokensan.tracer.report.sharing import (
    shareable,
    shareable_incident,
    shareable_model,
    without_folders,
)
from tokensan.tracer.report.text_report import render_incident
from tokensan.tracer.text import code_block, code_span, printable

_MAX_PAIRS = 60


def render_markdown(overview: Overview) -> str:
    """Render an overview that was made `to_share`."""
    examples = [*map(shareable_incident, overview.faults.examples())]
    if examples:
        # This sentence holds only numbers and our own words.
        happened = narrative.what_happened(examples[0])
        blocks = [f"# {happened[0].upper()}{happened[1:]}"]
    else:
        blocks = ["# Faults were counted" if overview.has_faults else "# No incident"]
    blocks.append("Recorded by tokensan, which follows token ids from sampler to embedding.")
    if overview.faults.count > 1 or overview.repeats:
        blocks.append(_block(overview.faults.table()))
    for number, incident in enumerate(examples, 1):
        run = overview.history.runs.get(incident.first.get("run_id"), Run())
        blocks.append(f"## Incident {number}" if len(examples) > 1 else "## What happened")
        blocks += _sections(incident, run)
    blocks += [
        "## Coverage",
        _block([*overview.about_the_runs(), overview.totals()]),
    ]
    return "\n\n".join(blocks)


def _block(lines: list[str]) -> str:
    return code_block("\n".join(map(without_folders, lines)))


def _sections(incident: Incident, run: Run) -> list[str]:
    facts = Facts(incident)
    request = facts.request
    blocks = [code_block(render_incident(incident, to_share=True))]
    model = shareable_model(request.get("model") or run.model, run)
    environment = shareable(run.versions) | {"model": model} | facts.setup.for_a_bug_report()
    blocks += ["### Environment", _list(environment) or "The trace does not record it."]
    if not facts.is_call:
        about = {
            "endpoint": request.get("endpoint"),
            "prompt length": request.get("prompt_length"),
            "constraints": ", ".join(facts.constraints) or None,
            "LoRA": request.get("lora"),
        }
        lines = [_list(about), _list(facts.parameters, code_names=True)]
        blocks += ["### Request", "\n".join(filter(None, lines)) or "The trace does not record it."]
        if request:
            blocks.append("The prompt and the contents of constraints are left out.")
    if stack := facts.stack:
        function = incident.first.get("function")
        blocks.append("### Stack")
        blocks += [f"The probe sits at {code_span(function)}."] if function else []
        blocks.append(code_block("\n".join(stack)))
    return blocks


def _list(pairs: dict[str, object], *, code_names: bool = False) -> str:
    def name_of(name: str) -> str:
        is_plain = name.isascii() and name.replace(" ", "").isalpha() and name == name.strip()
        return printable(name) if is_plain and not code_names else code_span(name)

    known = [(name, value) for name, value in pairs.items() if value is not None]
    return "\n".join(f"- {name_of(name)}: {code_span(value)}" for name, value in known[:_MAX_PAIRS])
