"""Stock and guarded servers share vLLM's compile caches, and never each other's graphs.

The model is vLLM's embedding layer and a plain position table, compiled by vLLM's own backend and
Inductor. It is given an id in the padding, which a stock graph reads and a guarded one does not.
"""

import pytest

from tests.real_vllm.rig import V1_17, V2_24, V2_36

IDS = [5, 1010, 7]
STOCK = {"rows": IDS, "checks": [], "names_wpe": False}
ONE_FOR_EACH_TABLE = ["tokensan::check_layer", "tokensan::check_table"]
GUARDED = {"rows": [5, 0, 7], "checks": ONE_FOR_EACH_TABLE, "names_wpe": True}
COMPILED, CACHED = {"cached": False}, {"cached": True}


@pytest.fixture
def embed(start, runner, cache, tmp_path):
    """Each call is a new process on the same cache."""
    environment = {
        "VLLM_CACHE_ROOT": str(tmp_path),
        # A guarded process sets this, which would change the key by chance.
        "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "TOKENSAN_",
        "VLLM_USE_AOT_COMPILE": str(int(cache == "aot")),
    }
    cache_dir = str(tmp_path / "chosen") if cache == "cache_dir" else ""

    def embed(policy=None, **options):
        engine = start(runner, policy)
        result = engine.call(
            "tests.real_vllm.inside.compiled:embed",
            ids=IDS,
            environment=environment,
            cache_dir=cache_dir,
            **options,
        )
        engine.close()
        return result

    return embed


@pytest.mark.parametrize(
    ("runner", "cache"),
    [
        pytest.param(V1_17, "aot", marks=pytest.mark.wide),
        (V1_17, "piecewise"),
        (V1_17, "cache_dir"),
        (V2_24, "aot"),
        (V2_36, "aot"),
    ],
)
def test_stock_first(embed, cache):
    assert embed() == STOCK | COMPILED
    if cache != "piecewise":  # whose key already holds the traced source files
        assert embed("drop", kept_apart=False) == STOCK | CACHED  # the control
    assert embed("drop") == GUARDED | COMPILED
    assert embed() == STOCK | CACHED


@pytest.mark.parametrize(("runner", "cache"), [(V1_17, "aot"), (V2_36, "cache_dir")])
def test_guarded_first_and_one_graph_for_every_policy(embed):
    assert embed("drop") == GUARDED | COMPILED
    assert embed() == STOCK | COMPILED
    assert embed("clamp") == GUARDED | CACHED | {"rows": [5, 999, 7]}
