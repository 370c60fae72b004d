"""What vLLM's use of torch.compile needs on the rig."""

import os

import torch


def install():
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass

    os.environ.pop("TORCHDYNAMO_DISABLE", None)
    torch._dynamo.config.disable = False
    # Probing the CPU and precompiling headers are slow. As defaults, these reach every thread.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    for name, value in quick.items():
        torch._inductor.config._config[name].default = value
    FixFunctionalizationPass.__call__ = lambda self, graph: None  # It names CUDA kernels.
