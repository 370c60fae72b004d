"""The rigs have no torchvision, and vLLM's LLaVA and Qwen3.5 import image code that needs it."""

import importlib
import sys
from importlib import metadata
from types import ModuleType

# Each module that needs it, and one with the same helpers that does without.
_STAND_INS = {
    "pixtral.image_processing_pixtral": "pixtral.image_processing_pil_pixtral",
    "qwen2_vl.image_processing_qwen2_vl": "qwen2_vl.image_processing_pil_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl": "qwen2_vl.image_processing_pil_qwen2_vl",
}


class _LazyAlias(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        stand_in = _STAND_INS[self.__name__.removeprefix("transformers.models.")]
        return getattr(importlib.import_module(f"transformers.models.{stand_in}"), name)


def install():
    if not metadata.version("transformers").startswith("4."):
        for name in (f"transformers.models.{each}" for each in _STAND_INS):
            sys.modules.setdefault(name, _LazyAlias(name))
