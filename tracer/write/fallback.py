"""The temporary folder that stands in for a trace folder, and the notes that lead to it.

The notes are files with telling names, since a full disk still takes an empty file.
"""

import contextlib
import errno
import os
import re
import stat
import tempfile
from pathlib import Path

from tokensan.tracer.settings import Settings
from tokensan.tracer.write.trace_file import make_folder, write_privately

FOLDER_NAME = re.compile(r"tokensan-\d+-(?P<run_id>.+)")
NOTE_NAME = re.compile(r"records-(?P<fate>elsewhere|lost)-(?P<run_id>.+)")
_INSTEAD_OF = ".instead-of"


def fallback_folder(config: Settings) -> Path:
    """Return a private temporary folder, the same for every process of a run. Raises OSError."""
    folder = Path(tempfile.gettempdir(), f"tokensan-{os.geteuid()}-{config.run_id}")
    make_folder(folder)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(errno.EACCES, "Owned by another user", str(folder))
    _note(folder / _INSTEAD_OF, config.trace_dir)
    return folder


def leave_note(config: Settings, stored_in: Path | None) -> bool:
    """Note in the trace folder that records went elsewhere, or nowhere. Return whether it could."""
    fate = "lost" if stored_in is None else "elsewhere"
    return _note(config.trace_dir / f"records-{fate}-{config.run_id}", stored_in)


def fallback_folders() -> dict[Path, Path | None]:
    """Return this machine's temporary folders, each with the folder that it stands in for."""
    with contextlib.suppress(OSError):
        found = Path(tempfile.gettempdir()).glob("tokensan-*")
        return {each: path_in(each / _INSTEAD_OF) for each in found if FOLDER_NAME.match(each.name)}
    return {}


def path_in(note: Path) -> Path | None:
    with contextlib.suppress(OSError), open(os.open(note, os.O_NONBLOCK), "rb", 0) as file:
        if name := file.read(4096):
            return Path(os.fsdecode(name))
    return None


def _note(note: Path, path: Path | None) -> bool:
    if not os.path.exists(note):
        with contextlib.suppress(OSError):
            write_privately(note, os.fsencode(path or ""))
    return os.path.exists(note)
