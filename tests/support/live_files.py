"""Reads a trace that may still be written to."""

import json


def records_so_far(path):
    """A reader can see the start of one `write` before its end, so a line needs its newline."""
    *lines, _unfinished = path.read_bytes().split(b"\n")
    return [json.loads(line) for line in lines]
