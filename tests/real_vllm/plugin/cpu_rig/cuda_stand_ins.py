"""What vLLM's GPU code expects of CUDA, on a device where everything is synchronous."""

import functools
import importlib.util

import torch
import xgrammar


def do_nothing(*args, **kwargs):
    pass


class Synchronous:
    """A stream or an event."""

    device = torch.device("cpu")
    __init__ = record = wait = synchronize = do_nothing
    wait_stream = wait_event = record_event = __exit__ = do_nothing

    def __enter__(self):
        return self

    def query(self):
        return True


def install():
    if importlib.util.find_spec("vllm.v1.worker.cpu"):
        # vLLM's own stand-ins, which also replace the V2 runner's unified-memory buffers.
        importlib.import_module("vllm.v1.worker.cpu.shm")
        importlib.import_module("vllm.v1.worker.cpu.buffer_utils").is_uva_available = lambda: True
    torch.Event = torch.cuda.Event = torch.cuda.Stream = Synchronous
    torch.cuda.stream = torch.cuda.current_stream = Synchronous
    torch.cuda.synchronize = torch.cuda.set_stream = torch.Tensor.record_stream = do_nothing
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = do_nothing
    torch.cuda.empty_cache = do_nothing
    torch.Tensor.cuda = lambda tensor: tensor
    _let_grammar_masks_apply()


def _let_grammar_masks_apply():
    """The runners pin their row indices, and V1 passes a tensor where the kernel wants a list."""
    from vllm.v1.structured_output import utils
    from vllm.v1.worker.gpu import structured_outputs

    class UnpinnedTorch:
        def __getattr__(self, name):
            return getattr(torch, name)

        def tensor(self, *args, pin_memory=False, **kwargs):
            return torch.tensor(*args, **kwargs)

    apply_mask = xgrammar.apply_token_bitmask_inplace

    @functools.wraps(apply_mask)
    def apply_mask_to_listed_rows(logits, bitmask, *, indices=None, **kwargs):
        rows = indices.tolist() if isinstance(indices, torch.Tensor) else indices
        widened = logits.float()  # The CPU kernel of older releases takes only float32.
        apply_mask(widened, bitmask, indices=rows, **kwargs)
        logits.copy_(widened)

    utils.torch = structured_outputs.torch = UnpinnedTorch()
    xgrammar.apply_token_bitmask_inplace = apply_mask_to_listed_rows
