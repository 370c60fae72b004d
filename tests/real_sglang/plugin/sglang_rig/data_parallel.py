"""Lets data-parallel attention run on CPU tensors."""


def install():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend

    def by_its_group(method):
        """SGLang registers these operators for CUDA alone."""
        return lambda output, input, group_name: method(
            parallel_state._groups[group_name](), output, input
        )

    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        method = getattr(parallel_state.GroupCoordinator, f"_{name}")
        setattr(parallel_state, f"reg_{name}", by_its_group(method))
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    Backend.get_cuda_graph_seq_len_fill_value = lambda backend: 1  # pads an idle rank's batch
