"""Closes the gaps between Triton's interpreter and its compiler that vLLM's kernels fall into."""

import ast

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import autotuner, interpreter


def install():
    _fold_argmax_over_nan()
    _accept_bool_arguments()
    _make_loop_variables_tensors()
    _accept_integer_masks()
    _prepare_kernels()
    autotuner.Autotuner.prune_configs = lambda self, _: self.configs[:1]  # Nothing can be timed.
    libdevice.isnan = lambda x: x != x
    libdevice.log1p = lambda x: tl.log(1 + x)


def _fold_argmax_over_nan():
    """Without this the advisory's bug is invisible: NumPy's argmax stops at the first NaN.

    Triton's combine function takes its second operand whenever either is NaN, so a left fold gives
    the best element after the last NaN, or the last element. A GPU may fold in another order.
    """
    reduce = interpreter.ReduceOps.apply_impl

    def apply_impl(self, operands):
        if self.combine_fn == tl.standard._argmax_combine_tie_break_left:
            values = operands[0].handle.data
            if values.ndim == 1 and len(nans := np.flatnonzero(values != values)):
                start = min(nans[-1] + 1, len(values) - 1)
                best = start + np.argmax(values[start:])
                return (
                    self.to_tensor(values[best], operands[0].dtype),
                    self.to_tensor(np.int32(best), tl.int32),
                )
        return reduce(self, operands)

    interpreter.ReduceOps.apply_impl = apply_impl


def _accept_bool_arguments():
    convert = interpreter._implicit_cvt

    def implicit_cvt(argument):
        if isinstance(argument, bool):
            return tl.tensor(interpreter.TensorHandle(np.array([argument]), tl.int1), tl.int1)
        return convert(argument)

    interpreter._implicit_cvt = implicit_cvt


def _make_loop_variables_tensors():
    """Kernels call `.to` on loop variables; the interpreter converts only what is assigned."""

    def visit_for(self, node):
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) in ("range", "tl.range"):
            (assignment,) = ast.parse(f"{node.target.id} = {node.target.id}").body
            for part in ast.walk(assignment):
                ast.copy_location(part, node)
            node.body.insert(0, assignment)
        return self.generic_visit(node)

    interpreter.ASTTransformer.visit_For = visit_for


def _prepare_kernels():
    """The convolution's grid function writes into its arguments, which a compiler ignores. And the
    linear attention's kernels call `tl.exp` by an alias, which the interpreter does not patch."""
    init = interpreter.GridExecutor.__init__

    def prepare(self, function, names, grid, *args):
        for name in ("exp", "exp2", "log", "log2"):
            if tl.core.is_builtin(function.__globals__.get(name)):
                function.__globals__[name] = lambda x, name=name: getattr(tl, name)(x)
        on_a_copy = (lambda arguments: grid(dict(arguments))) if callable(grid) else grid
        init(self, function, names, on_a_copy, *args)

    interpreter.GridExecutor.__init__ = prepare


def _accept_integer_masks():
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def as_bool(mask):
        return interpreter.TensorHandle(mask.data.astype(bool), tl.int1)

    def create_masked_load(self, pointers, mask, *args, **kwargs):
        return load(self, pointers, as_bool(mask), *args, **kwargs)

    def create_masked_store(self, pointers, value, mask, *args, **kwargs):
        return store(self, pointers, value, as_bool(mask), *args, **kwargs)

    builder.create_masked_load, builder.create_masked_store = (
        create_masked_load,
        create_masked_store,
    )
