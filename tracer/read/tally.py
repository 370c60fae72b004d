"""What a reading took in, and what it left out."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tokensan.tracer.text import counted, printable


class Skip(Enum):
    """Why a line that may hold a record was not read: what to call it, and what else to say."""

    DAMAGED = ("cut, damaged or oversized line", "")
    QUOTED = (
        "line",
        "a record stands inside other text there, which a client may have written; "
        "give the trace folder, or the log as the server printed it",
    )
    UNMARKED = (
        "line",
        "a record or a run's start lacks the mark of the run before it, so a client may have "
        "written it; give the trace folder, or each run's log as a file of its own",
    )
    NEWER = ("line", "a record has a newer format version; upgrade tokensan to read it")
    UNKNOWN_JSON = (
        "line",
        "this is JSON that holds records in a field which tokensan does not know; "
        "give the log's own lines, as `jq -r` prints them",
    )
    UNKNOWN_CSV = (
        "line",
        "this is CSV with no header row that names a `message` column; "
        "add that row, or give the log's own lines",
    )


@dataclass
class Tally:
    records: int = 0
    duplicates: int = 0
    other_lines: int = 0
    own_messages: int = 0  # those of the other lines that tokensan printed
    probe_warnings: int = 0  # those of them that say a probe failed
    says_guarded: bool = False  # one of them says that probes attached
    says_incidents: bool = False  # one of them is a supervisor's count of incidents
    other_files: int = 0
    skipped: Counter[Skip] = field(default_factory=Counter)
    first_skipped: dict[Skip, str] = field(default_factory=dict)
    mistyped: Counter[str] = field(default_factory=Counter)
    cut_files: list[str] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)  # those that were searched
    files: set[Path] = field(default_factory=set)  # those that were given by name

    @property
    def is_incomplete(self) -> bool:
        return bool(self.skipped or self.cut_files)

    def notes(self) -> list[str]:
        """Return a sentence for each kind of thing that was left out, safe to print."""
        notes = [f"{name} is cut off or corrupt; read up to the damage" for name in self.cut_files]
        for skip, count in self.skipped.items():
            noun, why = skip.value
            note = f"skipped {counted(count, noun)} (first at {self.first_skipped[skip]})"
            notes.append(f"{note}: {why}" if why else note)
        if self.other_lines:
            notes.append(f"skipped {counted(self.other_lines, 'line')} with no trace record")
        if self.other_files:
            notes.append(f"skipped {counted(self.other_files, 'file')} not named as a trace or log")
        if self.duplicates:
            notes.append(f"skipped {counted(self.duplicates, 'duplicate record')}")
        if self.mistyped:
            fields = counted(self.mistyped.total(), "field")
            notes.append(f"ignored {fields} of the wrong type ({', '.join(sorted(self.mistyped))})")
        return [printable(note, 1000) for note in notes]
