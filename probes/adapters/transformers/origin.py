"""Finds where the NaN in a row of `generate()` was born, in a way that the program cannot notice.

That takes another forward pass. It runs on a twin of the model, which shares its weights and has
none of the program's hooks, and only if every module in it is a library's.
"""

import functools
import inspect
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tokensan.probes import Policy, current_policy, find_nan_origin
from tokensan.probes.diagnosis.weights import dtype_name, is_finite, is_readable, layer_of
from tokensan.probes.pytorch.context.reading import submodules
from tokensan.probes.pytorch.context.twins import HOOKS, can_run_unnoticed, twin_of

_NOTHING = dict.fromkeys(("layer", "position", "module", "parameter", "kind", "dtype"))


def nan_origin(loop: FrameType, ids: Tensor, row: int) -> dict[str, Any] | None:
    """Return the `nan_origin` of the sequence `ids[row]`, or None if nothing shows it."""
    model = loop.f_locals["self"]
    if current_policy() is Policy.ASSERT:  # the program stops here, and wants to know why
        return _run_again(model, loop, ids, row)
    modules = dict(submodules(model))
    is_altered = any(map(_is_altered, modules.values()))
    needs_a_hook = is_altered and int(ids[row].min()) < 0  # to swap a marker out
    if needs_a_hook or not can_run_unnoticed(model):
        return _broken_weight(modules)
    origin = _run_again(twin_of(model, _own_hooks), loop, ids, row)
    # A NaN that the twin does not make may be the work of a hook.
    return None if origin["kind"] == "transient" and is_altered else origin


def _run_again(model: Any, loop: FrameType, ids: Tensor, row: int) -> dict[str, Any]:
    """Run the row's whole sequence again with no cache: the NaN may be older than this step."""
    step, given = loop.f_locals["model_kwargs"], _arguments_of_generate(loop, model)
    samples = len(next(iter(given.values()), ids))
    sample = row // (len(ids) // samples)  # beams and several sequences repeat each input
    inputs = {name: each[sample : sample + 1] for name, each in given.items()}
    live = torch.ones(ids.shape[-1], dtype=torch.bool)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[row : row + 1]
    else:
        inputs.pop("token_type_ids", None)
        inputs["input_ids"] = ids[row : row + 1]
        for name in ("attention_mask", "position_ids"):  # each is a step ahead by now
            inputs.pop(name, None)
            if isinstance(step.get(name), Tensor) and step[name].shape[-1] >= ids.shape[-1]:
                inputs[name] = step[name][..., row : row + 1, : ids.shape[-1]]
        live = inputs.get("attention_mask", live[None])[0].bool()
    return find_nan_origin(model, functools.partial(model, **inputs, use_cache=False), live)


def _arguments_of_generate(loop: FrameType, model: Any) -> dict[str, Tensor]:
    frame = loop.f_back
    while frame is not None and frame.f_code.co_name != "generate":
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    given = {model.main_input_name: variables.get("inputs"), **variables.get("kwargs", {})}
    accepted = inspect.signature(model.forward).parameters
    return {name: each for name, each in given.items() if name in accepted and type(each) is Tensor}


def _is_altered(module: nn.Module) -> bool:
    state = vars(module)
    hooks = (hook for table in HOOKS for hook in state[table].values())
    return module.training or "forward" in state or not all(map(_is_transformers_own, hooks))


def _is_transformers_own(hook: object) -> bool:
    """Return whether `hook` is one of those by which a model collects its hidden states."""
    return type(hook) is FunctionType and hook.__module__.startswith("transformers.")


def _own_hooks(module: nn.Module, table: str) -> dict[int, Any]:
    return {key: each for key, each in vars(module)[table].items() if _is_transformers_own(each)}


def _broken_weight(modules: dict[str, nn.Module]) -> dict[str, Any] | None:
    """Return the first parameter that is not finite. A table's broken row may never be read."""
    for path, module in modules.items():
        parameters = {} if issubclass(type(module), nn.Embedding) else vars(module)["_parameters"]
        for name, weight in parameters.items():
            if type(weight) is nn.Parameter and is_readable(weight) and not is_finite(weight):
                place = {"layer": layer_of(path), "module": path, "parameter": f"{path}.{name}"}
                return _NOTHING | place | {"kind": "weight", "dtype": dtype_name(weight)}
    return None
