"""How an incident's server was set up, so that advice proposes nothing that is in force.

A trace need not record the setup. A setting that is not known may be proposed.
"""

from tokensan.tracer.records import Record
from tokensan.tracer.text import printable

_WIDE_DTYPES = ("bfloat16", "float32")
_PARALLELISM = ("tensor", "pipeline", "data")


class Setup:
    def __init__(self, recorded: Record) -> None:
        self._recorded = recorded
        self._is_sglang = recorded.get("engine") == "sglang"

    def is_on(self, name: str) -> bool:
        return bool(self._recorded.get(name))

    def is_off(self, name: str) -> bool:
        return name in self._recorded and not self._recorded[name]

    @property
    def wide_dtype(self) -> str | None:
        """The model's dtype, if it has the range of float32."""
        dtype = self._recorded.get("dtype")
        return dtype if dtype in _WIDE_DTYPES else None

    @property
    def eager_flag(self) -> str | None:
        """What turns compilation and CUDA graphs off, or None if they are off."""
        if self.is_on("eager"):
            return None
        if self._is_sglang:
            return "both --cuda-graph-backend flags set to disabled"
        return "--enforce-eager"

    @property
    def sync_flag(self) -> str | None:
        """What turns async scheduling off, or None if it is off."""
        if self.is_off("async_scheduling"):
            return None
        return "--disable-overlap-schedule" if self._is_sglang else "--no-async-scheduling"

    @property
    def more_range(self) -> str | None:
        """What would give the model's numbers more range, or None if nothing would."""
        steps = [] if self.wide_dtype else ["bfloat16 or float32 in place of float16"]
        kv_dtype = self._recorded.get("kv_dtype")
        has_plain_kv = kv_dtype in (*_WIDE_DTYPES, "float16")
        parts = ["weights"] * (not self.is_off("quantization")) + ["KV cache"] * (not has_plain_kv)
        steps += [f"no quantized {' or '.join(parts)}"] * bool(parts)
        return f"use {', and '.join(steps)}" if steps else None

    def for_a_bug_report(self) -> dict[str, object]:
        """Return the server's facts under the names that a reader knows. Unknown ones are None."""
        get = self._recorded.get
        return {
            "checkpoint": get("checkpoint"),
            "dtype": get("dtype"),
            "KV dtype": get("kv_dtype"),
            "quantization": "none" if self.is_off("quantization") else get("quantization"),
            "parallelism": self._parallelism(),
            "drafter": "none" if self.is_off("drafter") else self._drafter(),
            "eager": get("eager"),
            "async scheduling": get("async_scheduling"),
        }

    def _parallelism(self) -> str | None:
        sizes = {kind: self._recorded.get(f"{kind}_parallel") for kind in _PARALLELISM}
        if sizes["data"] == 1:  # vLLM tells each replica of a dense model that it is alone
            del sizes["data"]
        parts = [f"{kind} {printable(size)}" for kind, size in sizes.items() if size]
        return ", ".join(parts + ["expert"] * self.is_on("expert_parallel")) or None

    def _drafter(self) -> str | None:
        method, name, tokens = map(
            self._recorded.get, ("drafter", "draft_checkpoint", "draft_tokens")
        )
        parts = (method, name, tokens and f"{tokens} draft tokens")
        return ", ".join(printable(part) for part in parts if part) or None
