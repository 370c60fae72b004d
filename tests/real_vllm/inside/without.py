"""Runs in a rig: takes a part of tokensan out or breaks it, so that a test sees what follows."""

import json
import os
import pkgutil
from unittest import mock


def take_out():
    """TAKEN_OUT maps functions, as "module:Class.method", to what they return from now on."""
    for path, result in json.loads(os.environ["TAKEN_OUT"]).items():
        module, _, names = path.partition(":")
        owner, _, name = names.rpartition(".")
        holder = pkgutil.resolve_name(f"tokensan.probes.{module}:{owner}")
        # A context variable is read with `get`.
        stand_in = mock.Mock(return_value=result, get=lambda result=result: result)
        mock.patch.object(holder, name, stand_in).start()


def break_own_code(llm, path):
    """From now on one of tokensan's own functions, "module:Class.method", raises."""

    def broken(*args, **kwargs):
        raise ZeroDivisionError

    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, broken)
