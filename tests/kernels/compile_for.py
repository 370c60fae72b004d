"""Compiles every Triton kernel for a GPU that need not be here, through its real launcher.

    python compile_for.py cuda 80

Prints each kernel's number of compilations: after the trials that a server runs as it starts, and
again after launches with other batch sizes, alignments, options and policies.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tokensan.kernels.guard import programs
from tokensan.kernels.guard.board import Board, Repair
from tokensan.kernels.guard.interface import Rows, Sampled
from tokensan.kernels.guard.trials import trials
from tokensan.kernels.guard.triton_kernels import TritonKernels
from tokensan.kernels.sampling import defect_triton, triton_kernels

V = 151936


class AbsentGPU:
    def __init__(self, backend, arch):
        self.target = GPUTarget(backend, *((int(arch), 32) if backend == "cuda" else (arch, 64)))

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def ints(*shape, offset=0, dtype=torch.int32):
    return torch.zeros(shape[0] + offset, *shape[1:], dtype=dtype)[offset:]


def launch_guard(kernels, batch, width, offset):
    each = ints(batch, offset=offset)
    for dtype in (torch.int32, torch.int64):
        flat = ints(batch * width, offset=offset, dtype=dtype)
        kernels.check_lookup(batch, flat, V, owned=bool(offset))
    rows = ints(batch, width, offset=offset, dtype=torch.int64)
    kernels.check_ids(batch, flat, V, Rows(each, each, each, False, -1, each), layout_role=offset)
    kernels.check_ids(batch, rows, V + width, Rows(all_drafts=True), repair=bool(offset))
    kernels.check_ids(batch, each, V, Rows(each.long(), logit_ends=each.long()))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        logits = torch.empty(batch, V, dtype=dtype)
        for view in (logits, logits[:, :50257], logits[:, 1:17], logits[:, ::2], logits[:, :1]):
            kernels.scan_logits(view, last=True, first_row=offset, repair=True)
            kernels.scan_model_logits(view, first_row=offset)
            kernels.check_hidden_states(batch, view, each)
    kernels.check_sampled(batch, each[:, None], V, Sampled(logit_ends=each.long()))
    kernels.check_sampled(batch, rows, V, Sampled())
    kernels.check_sampled(batch, rows, V, Sampled(each, each, each > 0, each, each))
    kernels.check_sampled(batch, rows, V, Sampled(each, places=rows.int(), source=flat))


def launch_sampling():
    each, drafts, probs = ints(2, dtype=torch.int64), ints(4, dtype=torch.int64), torch.ones(4, V)
    ends = torch.tensor([2, 4])
    for module in (triton_kernels, defect_triton):
        module.sample_recovered_tokens(probs, probs[:2], drafts, ends, 1024)
    rows = triton_kernels.rejection_sample(drafts, ends, probs[:, 0], probs[:, 0], drafts, each, 3)
    triton_kernels.prepare_next_token_ids_padded(rows, each > 0, each, V)
    triton_kernels.rotate_inputs(drafts, ends, each, each, 1)


def compilations():
    """Of every JIT function that no other calls."""
    counts = {}
    for module in (programs, triton_kernels, defect_triton):
        functions = {n: f for n, f in vars(module).items() if isinstance(f, JITFunction)}
        for name, function in functions.items():
            called = any(f"{name}(" in f.src for f in functions.values() if f is not function)
            if not called and function.module == module.__name__:
                compiled = function.device_caches[0][0].values()
                assert all(each.kernel for each in compiled)
                counts[f"{module.__name__}.{name}"] = len(compiled)
    return counts


def main():
    triton.runtime.driver.set_active(AbsentGPU(*sys.argv[1:]))
    run = JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **kwargs: run(self, *args, warmup=True, **kwargs)

    kernels = TritonKernels(Board(2, 65, pinned=False), torch.device("cpu"))
    for trial in trials():
        trial.launch(kernels, *trial.tensors)
    launch_sampling()
    before = compilations()
    for repair, batch, width in zip(Repair, (1, 16, 33), (1, 16, 3), strict=True):
        kernels.begin(repair, 1)
        launch_guard(kernels, batch, width, batch % 2)
    print(json.dumps([before, compilations()]))


if __name__ == "__main__":
    main()
