"""The rigs have no torchvision, and vLLM's LLaVA imports Pixtral's image code, which needs it."""

import importlib
import sys
from importlib import metadata
from types import ModuleType

_NEEDS_IT = "transformers.models.pixtral.image_processing_pixtral"
_DOES_WITHOUT = "transformers.models.pixtral.image_processing_pil_pixtral"


class _LazyAlias(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_DOES_WITHOUT), name)


def install():
    if not metadata.version("transformers").startswith("4."):
        sys.modules.setdefault(_NEEDS_IT, _LazyAlias(_NEEDS_IT))
