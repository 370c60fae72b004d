"""The weights of an SGLang model, those of its LoRA adapters included."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from tokensan.probes.adapters.kit.fused_weights import FusedWeights
from tokensan.probes.adapters.sglang.kv import srt
from tokensan.probes.diagnosis.weights import Fields, is_finite, is_readable


class ModelWeights(FusedWeights):
    def __init__(self, runner: Any, lora_id: str | None = None) -> None:
        """With `lora_id`, that adapter's weights count as the model's."""
        super().__init__(runner, runner.model)
        self._lora_id = lora_id

    def broken_in(self, modules: Iterable[tuple[str, nn.Module]]) -> Fields | None:
        modules = [*modules]
        if (found := super().broken_in(modules)) or self._lora_id is None:
            return found
        manager, paths = self._runner.lora_manager, {path for path, _ in modules}
        for name in broken_in_adapter(manager.loras[self._lora_id]):
            if name.partition(".lora_")[0] in paths:
                return {"parameter": name, "adapter": manager.lora_refs[self._lora_id].lora_name}
        return None

    def expert_at(self, module: Any, local: int) -> int | None:
        arguments = srt("managers.scheduler").get_exec().moe
        is_in_order = not arguments.enable_eplb and arguments.init_expert_location == "trivial"
        if not is_in_order or arguments.ep_num_redundant_experts:
            return None
        # The rows past the routed experts hold the shared ones.
        routed = range(getattr(module, "_num_global_routed", 0))
        local_of = getattr(module, "_map_global_expert_id_to_local_expert_id", lambda _: None)
        return next((each for each in routed if local_of(each) == local), None)


def broken_in_adapter(adapter: Any) -> list[str]:
    """Return the matrices of a `LoRAAdapter` that are not finite."""
    groups = adapter.embedding_layers, *(layer.weights for layer in adapter.layers)
    return [
        name.removeprefix("base_model.model.")
        for weights in groups
        for name, matrix in weights.items()
        if is_readable(matrix) and not is_finite(matrix)
    ]
