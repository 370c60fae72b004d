"""The weights of a vLLM model, those of its LoRA adapters included."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tokensan.probes.adapters.kit.fused_weights import FusedWeights
from tokensan.probes.diagnosis.weights import Fields, is_finite, is_readable

_OF_ADAPTERS = "_stacked"  # such tensors have a slot for each adapter that is active

adapter_names: dict[int, str] = {}  # by id, as this worker has loaded them


class ModelWeights(FusedWeights):
    def __init__(self, runner: Any, adapter_id: int | None = None) -> None:
        """With `adapter_id`, that adapter's weights count as the model's."""
        super().__init__(runner, runner.get_model())
        self._adapter_id = adapter_id

    def tensors_of(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        yield from super().tensors_of(module)
        if (slot := self._slot()) is not None:
            for name, stacks in vars(module).items():
                if name.endswith(_OF_ADAPTERS):
                    for stack in stacks if isinstance(stacks, list | tuple) else [stacks]:
                        if isinstance(stack, Tensor) and is_readable(stack) and slot < len(stack):
                            yield name, stack[slot]

    def describe(self, path: str, module: nn.Module, name: str, weight: Tensor) -> Fields:
        if not name.endswith(_OF_ADAPTERS):
            return super().describe(path, module, name, weight)
        parameter = f"{path}.{name.removesuffix(_OF_ADAPTERS)}"
        return {"parameter": parameter, "adapter": adapter_names.get(self._adapter_id or 0)}

    def expert_at(self, module: Any, local: int) -> int | None:
        if self._runner.vllm_config.parallel_config.enable_eplb:
            return None  # experts move between ranks
        places = getattr(module, "_expert_map", None)  # with expert parallelism
        if places is None:
            return local
        return places.tolist().index(local) if local in places else None

    def _slot(self) -> int | None:
        if self._adapter_id is None:
            return None
        slots: list[int | None] = self._runner.lora_manager._adapter_manager.lora_index_to_id
        return slots.index(self._adapter_id) if self._adapter_id in slots else None


def broken_in_adapter(adapter: Any) -> list[str]:
    """Return the matrices of a `LoRAModel` that are not finite."""
    return [
        f"{module}.{name}"
        for module, weights in adapter.loras.items()
        for name in ("lora_a", "lora_b")
        if isinstance(matrix := getattr(weights, name), Tensor) and not is_finite(matrix)
    ]
