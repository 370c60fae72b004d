"""Runs in a rig: gives the tiny models the ways of large ones, before an engine starts."""

from vllm.model_executor.models.qwen3 import Qwen3Model

_model_inputs = set()


def with_a_fused_lookup():
    """As DeepSeek V3.2 and GLM read their table on one rank."""
    from vllm.model_executor.layers.fused_embed_norm import fused_embed_norm

    Qwen3Model.embed_input_ids = lambda self, ids: fused_embed_norm(ids, self.embed_tokens.weight)


def with_a_lookup_that_no_probe_knows():
    Qwen3Model.embed_input_ids = lambda self, ids: self.embed_tokens.weight[ids]


def with_several_mtp_modules():
    """MiMo's code can run them, but for an assert."""
    from vllm.model_executor.models.mimo_mtp import MiMoMTP

    def forward(self, input_ids, positions, hidden_states, inputs_embeds=None, **options):
        module = options.get("spec_step_idx", 0)
        return self.model(input_ids, positions, hidden_states, inputs_embeds, module)

    MiMoMTP.forward = forward


def watch_inputs(llm):
    def note(_module, _args, kwargs):
        _model_inputs.update(kwargs["input_ids"].tolist())

    llm.apply_model(lambda model: model.register_forward_pre_hook(note, with_kwargs=True))


def lowest_input(llm):
    return min(_model_inputs)


def speculator(llm):
    runner = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner
    return type(runner.speculator).__name__
