"""Mocks for GPU and image packages that SGLang imports and a text model on a CPU never calls."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_ABSENT = ("torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class _Unused(type):
    """A class, since SGLang inherits from these names and puts them in annotations."""

    def __getattr__(cls, name):
        return _unused(name)

    def __call__(cls, *args, **kwargs):
        return cls


def _unused(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unused(name, (), {})


def empty_module(name):
    module = ModuleType(name)
    module.__getattr__ = _unused
    return module


class _Importer:
    @classmethod
    def find_spec(cls, name, *_):
        return ModuleSpec(name, cls, is_package=True) if name.startswith(_ABSENT) else None

    @staticmethod
    def create_module(spec):
        return empty_module(spec.name)

    @staticmethod
    def exec_module(module):
        """It has no code."""


def install():
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # transformers keeps this answer, and so leaves the mock alone.
    sys.meta_path.insert(0, _Importer)
