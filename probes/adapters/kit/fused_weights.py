"""Names a weight of vLLM's or SGLang's layers as the checkpoint does, and finds its expert."""

from typing import Any

from torch import Tensor, nn

from tokensan.probes.diagnosis.weights import Fields, Weights, is_finite, layer_of

_OF_EXPERTS = ("w13_", "w2_")
_USUAL_PARTS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}


class FusedWeights(Weights):
    def __init__(self, runner: Any, model: nn.Module) -> None:
        super().__init__(model)
        self._runner = runner

    def head(self) -> Fields | None:
        """Describe the layer that makes the logits, and its weight if that is broken."""
        modules = self.model.named_modules(remove_duplicate=False)
        inside = [each for each in modules if "lm_head" in each[0].split(".")]
        if not inside:
            return None
        dtype = str(self._runner.model_config.dtype).removeprefix("torch.")
        return {"module": inside[0][0], "dtype": dtype, **(self.broken_in(inside) or {})}

    def describe(self, path: str, module: nn.Module, name: str, weight: Tensor) -> Fields:
        fields = super().describe(path, module, name, weight)
        path = path.removesuffix(".base_layer")  # inside a layer that takes adapters
        if name.startswith(_OF_EXPERTS) and weight.dim() > 1:
            return fields | self._of_an_expert(path, module, name, weight)
        if (part := self._broken_part(path, module, weight)) is not None:
            fields["checkpoint_name"] = self._in_checkpoint(f"{_parent(path)}.{part}.{name}")
        return fields

    def _broken_part(self, path: str, module: Any, weight: Tensor) -> str | None:
        packed = getattr(self.model, "packed_modules_mapping", None) or _USUAL_PARTS
        parts = packed.get(path.rpartition(".")[2], ())
        sizes = getattr(module, "output_partition_sizes", ())
        # A quantized weight may have been transposed or shuffled for its kernel.
        is_as_loaded = weight.itemsize > 1 and weight.shape[:1] == (sum(sizes),)
        if len(parts) < 2 or len(parts) != len(sizes) or not is_as_loaded:
            return None
        pieces = zip(parts, weight.detach().split(list(sizes)), strict=True)
        return next((part for part, piece in pieces if not is_finite(piece)), None)

    def _of_an_expert(self, path: str, module: Any, name: str, weight: Tensor) -> Fields:
        broken = [index for index, part in enumerate(weight) if not is_finite(part)]
        if len(broken) != 1 or (expert := self.expert_at(module, broken[0])) is None:
            return {"expert": None}  # one of them, but which one the token met was not seen
        fields: Fields = {"expert": expert}
        gate, up, down = (
            getattr(module, f"ckpt_{each}_proj_name", None) for each in ("gate", "up", "down")
        )
        if gate and name.endswith("_weight"):
            # Some kernels swap the two halves, so their order shows nothing.
            part = down if name.startswith("w2_") else f"{{{gate},{up}}}" if up else gate
            experts = path.removesuffix(".routed_experts")
            fields["checkpoint_name"] = self._in_checkpoint(f"{experts}.{expert}.{part}.weight")
        return fields

    def expert_at(self, module: Any, local: int) -> int | None:
        """Return the checkpoint's number of an expert on this rank, if that is known."""
        return None

    def _in_checkpoint(self, name: str) -> str:
        """Leave out the start of a name, where the engine has renamed that."""
        mapper = getattr(self.model, "hf_to_vllm_mapper", None)
        if getattr(mapper, "orig_to_new_prefix", None) and layer_of(name) is not None:
            before, number, after = name.partition(f".{layer_of(name)}.")
            return before.rpartition(".")[2] + number + after
        return name


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
