"""The text report: what happened, where the id was born, each hop, what was done, what to try."""

import textwrap

from tokensan.tracer.places import describe_origin
from tokensan.tracer.read.incidents import Incident
from tokensan.tracer.records import Event, Outcome
from tokensan.tracer.report import narrative, training
from tokensan.tracer.report.clues import clues
from tokensan.tracer.report.diagnosis import diagnose
from tokensan.tracer.report.facts import Facts
from tokensan.tracer.report.nan_origin import origin_of
from tokensan.tracer.report.overview import Overview
from tokensan.tracer.text import printable

_WIDTH = 100
_LABEL_WIDTH = 9
_LISTED_REQUESTS = 8
_BOLD, _DIM, _RED, _YELLOW = "1", "2", "1;31", "33"


def render_overview(overview: Overview, *, color: bool = False) -> str:
    faults, notices = overview.faults, overview.notices
    shown = faults.examples()
    blocks = ["\n".join(overview.timeline.lines())] if faults.count > 1 else []
    blocks += [render_incident(incident, color=color) for incident in shown]
    grouped = faults.count > len(shown)
    if faults.count > 1 or overview.repeats:
        blocks.append("\n".join(faults.table()))
    if overview.request is not None and not shown:
        blocks += [render_incident(notice, color=color) for notice in notices.examples()]
    elif notices.count:
        lines = [
            _notice(group.example, group.count)
            for group in notices.largest_first()
            if group.example
        ]
        blocks.append("\n".join(_paint(line, _DIM, color) for line in lines))
    closing = [
        _paint(line, _YELLOW, color and line.startswith("warning"))
        for line in overview.about_the_runs()
    ]
    hint = "; `tokensan explain --request ID` shows any one, --json all" if grouped else ""
    closing.append(_paint(overview.totals(), _BOLD, color) + hint)
    return "\n\n".join([*filter(None, blocks), "\n".join(closing)])


def render_incident(incident: Incident, *, color: bool = False, to_share: bool = False) -> str:
    """Show one incident. `to_share` leaves out request ids, the host's name and the advice."""
    facts, diagnosis = Facts(incident), diagnose(incident)
    rows = [("cause", f"{diagnosis.sentence} [{printable(incident.cause)}]")]
    # That an origin is absent is worth a line only where a known engine should have written one.
    if (
        origin := origin_of(incident)
        if "engine" in incident.setup
        else incident.detail("nan_origin")
    ):
        rows.append(("origin", describe_origin(origin)))
    rows += narrative.chain(incident)
    if facts.is_crash:
        rows += _about_the_crash(facts, to_share)
    elif facts.is_call and not facts.is_shared:
        rows += _about_the_call(facts)
    if training.is_training(incident):
        rows[1:] = training.rows(incident)
    rows.append(("outcome", narrative.ending(incident)))
    prose = [("note", clue) for clue in clues(incident)]
    if not to_share:
        rows.append(("when", narrative.whereabouts(incident)))
        prose += [("try", step) for step in diagnosis.advice]
    for label, text in prose:
        first, *rest = textwrap.wrap(
            text, _WIDTH - _LABEL_WIDTH - 2, break_long_words=False, break_on_hyphens=False
        )
        rows += [(label, first), *(("", line) for line in rest)]
    kind = "notice: " if incident.is_notice else ""
    subject = narrative.subject(incident, to_share=to_share)
    headline = f"{kind}{subject}: {narrative.what_happened(incident)}"
    lines = [_paint(headline, _BOLD if incident.is_notice else _RED, color)]
    for label, text in rows:
        if text:
            lines.append(f"  {_paint(label.ljust(_LABEL_WIDTH), _DIM, color)}{text}")
    return "\n".join(lines)


def _about_the_crash(facts: Facts, to_share: bool) -> list[tuple[str, str]]:
    names = facts.first.get("request_ids") or []
    listed = ", ".join(map(printable, names[:_LISTED_REQUESTS])) or "none"
    if to_share:
        listed = f"{len(names):,} in flight"
    elif len(names) > _LISTED_REQUESTS:
        listed += f" and {len(names) - _LISTED_REQUESTS:,} more, which --json lists"
    frames = [("" if depth else "at", frame) for depth, frame in enumerate(facts.stack[:-5:-1])]
    return [*frames, ("requests", "" if facts.first.get("in_program") else listed)]


def _about_the_call(facts: Facts) -> list[tuple[str, str]]:
    lookup = facts.hop(Event.EMBEDDING, Event.INDEX, Event.DECODE)
    tensor = [printable(lookup[name]) for name in ("dtype", "shape") if lookup.get(name)]
    tensor = [" ".join(tensor)] if tensor else []
    if lookup and facts.at_position and "row" not in lookup:
        tensor.append(f"first bad id{facts.at_position}")
    tensor += [
        f"{name} {printable(lookup[name])}"
        for name in ("min", "max")
        if lookup.get(name) not in (None, facts.value)
    ]
    rows = [("input", ", ".join(tensor)), ("where", _place(facts)), ("sample", _sample(facts))]
    return [*rows, ("caller", facts.caller or "")]


def _place(facts: Facts) -> str:
    place = [f"{name} {facts.text(name)}" for name in ("row", "column") if facts.text(name)]
    if len(at := facts.first.get("at") or ()) > 2:
        place.append(f"entry {printable(', '.join(map(str, at[2:])))}")
    argument = facts.text("argument")
    return ", ".join(place) + (f" of the argument {argument}" if argument and place else "")


def _sample(facts: Facts) -> str:
    if isinstance(facts.first.get("sample"), list):
        return f"one of {facts.text('sample')} in the dataset; which made this row is not known"
    whole = facts.text("sample_in_whole")
    note = f" (a Subset: {whole} in the dataset behind it)" if whole else ""
    return f"{facts.text('sample')} in the dataset{note}" if facts.text("sample") else ""


def _notice(example: Incident, count: int) -> str:
    site = f" at {printable(example.origin)}" if example.origin else ""
    more = f" (and {count - 1:,} more like it)" if count > 1 else ""
    if example.outcome == Outcome.PAST_END and example.ending is None:
        subject = narrative.subject(example)
        return f"notice: {subject}: a step in flight met its fault again, to no effect{more}"
    return (
        f"notice: {narrative.subject(example)}: {narrative.what_happened(example)}{site} "
        f"[{printable(example.cause)}]; {narrative.ending(example)}{more}"
    )


def _paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if color else text
