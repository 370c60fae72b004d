"""Lets the kernels' loops run in the interpreter of Triton 3.6 beside NumPy 2.5."""

import os
from typing import Any

import triton


def allow_scalar_loop_bounds() -> None:
    """Patch the interpreter's `int` of an array of one element, which newer NumPy refuses."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, *rest: Any) -> None:
        patch(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index
