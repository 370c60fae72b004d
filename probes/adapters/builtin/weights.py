"""Has the built-in engine's weights checked as it starts. Nothing changes them later."""

import functools
import os
from typing import Any

from torch import nn

from tokensan.probes import Event, Site
from tokensan.probes.adapters.kit.weight_changes import WeightChanges
from tokensan.probes.diagnosis.weight_check import WeightCheck
from tokensan.probes.diagnosis.weights import Weights

_SITE = Site(Event.WEIGHT, "Runner.launch")


def check(engine: Any) -> WeightChanges:
    changes = WeightChanges(_SITE, functools.partial(_new_check, engine.model.checkpoint))
    changes.note("load")
    return changes


def _new_check(checkpoint: Any) -> WeightCheck:
    """The engine packs its weights for its kernels, so this reads the checkpoint's mapped files."""
    model = nn.Module()
    for name in checkpoint:
        *path, leaf = name.split(".")
        if not (checkpoint.is_tied and path == ["lm_head"]):
            weight = nn.Parameter(checkpoint[name], requires_grad=False)
            functools.reduce(_child, path, model).register_parameter(leaf, weight)
    return WeightCheck(Weights(model), ["lm_head", "embed_tokens"], str(os.getpid()))


def _child(parent: nn.Module, name: str) -> nn.Module:
    if not hasattr(parent, name):
        parent.add_module(name, nn.Module())
    return parent.get_submodule(name)
