"""Programs do the same with and without tokensan, whether they are clean or faulty."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.programs import specimens, trainings
from tests.programs.training_answers import ANSWERS, assert_answer
from tests.support import wrapped
from tests.support.forked import forked
from tokensan.probes import activate
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.records import is_hop

RUN_THE_SPECIMENS = f"""
import pathlib, sys
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.programs import specimens, trainings
specimens.main(pathlib.Path.cwd())
"""


def accounts(folder, wrap):
    command = wrap(wrapped.python(RUN_THE_SPECIMENS))
    done = wrapped.finish(command, folder, OMP_NUM_THREADS=1)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "accounts.json").read_text())


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return accounts(tmp_path_factory.mktemp("stock"), list)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    return accounts(folder, wrapped.wrapped), wrapped.stored(folder)


@pytest.mark.parametrize("name", specimens.SPECIMENS)
def test_output_status_exception_random_state_and_runs_of_its_code_are_the_same(
    name, stock, guarded
):
    account, records = guarded[0][name], guarded[1]
    assert account["seen"] == stock[name]["seen"]
    # Its fault was there to be found, and was looked into without an error of ours.
    own = [record for record in records if record["pid"] == account["pid"]]
    assert [record for record in own if record["event"] == "probe_error"] == []
    incidents = specimens.SPECIMENS[name][1]
    assert sum(map(is_hop, own)) == incidents
    assert incidents or account["seen"]["status"] == 0


def incidents_of(name, guarded):
    pid = guarded[0][name]["pid"]
    return [each for each in Trace(guarded[1]) if pid in (hop["pid"] for hop in each.hops)]


@pytest.mark.parametrize("name", ANSWERS)
def test_a_nan_in_training_gets_its_right_answer(name, stock, guarded):
    (incident,) = incidents_of(name, guarded)
    assert_answer(incident, ANSWERS[name])
    assert trainings.BROKEN in stock[name]["seen"]["output"]


@pytest.mark.parametrize("name", trainings.CONTROLS)
def test_training_that_is_not_reported_ends_with_finite_weights(name, stock):
    assert stock[name]["seen"]["output"].splitlines()[-1].startswith("weights True")


def test_the_ranks_of_ddp_share_one_incident(guarded):
    (incident,) = incidents_of("training on two ranks", guarded)
    assert [(hop["rank"], hop["cause"]) for hop in incident.hops] == [
        (1, "nan_loss"),
        (0, "nan_gradient"),
    ]


# The save goes on only once the test has seen the command end.
SAVES_IN_THE_BACKGROUND = """
(touch part1; until [ -e ended ]; do sleep 0.02; done; touch part2) >&- 2>&- &
echo $!
"""


def test_a_background_save_is_finished(tmp_path):
    def parts(folder, wrap):
        folder.mkdir()
        done = wrapped.finish(wrap(["sh", "-c", SAVES_IN_THE_BACKGROUND]), folder)
        (folder / "ended").touch()
        wrapped.wait_until(lambda: wrapped.is_gone(int(done.stdout)))
        return done.returncode, sorted(path.name for path in folder.glob("part*"))

    saved = parts(tmp_path / "stock", list)
    assert parts(tmp_path / "guarded", wrapped.wrapped) == saved == (0, ["part1", "part2"])


def compile_and_fail(model):
    """Return the error of a bad id, and whether the graph came from the cache on disk."""
    from torch._dynamo.utils import counters

    counters.clear()
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError)) as caught:
        model(torch.tensor([1, 10]))
    return repr(caught.value), bool(counters["aot_autograd"]["autograd_cache_hit"])


def compiled():
    # With PyTorch's own kernels, there is no C++ to compile.
    return torch.compile(nn.Embedding(10, 4), options={"fallback_by_default": True})


def never_guarded():
    return compile_and_fail(compiled())


def guarded_before_and_after(folder):
    activate(trace_dir=folder).close()
    model = compiled()
    between = compile_and_fail(model)
    with activate(trace_dir=folder) as guard:
        compile_and_fail(model)
    return between, [each["value"] for each in guard.incidents], compile_and_fail(model)[0]


def test_a_graph_compiled_after_close_is_a_stock_graph_that_no_guarded_run_loads(tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    error, was_cached = forked(never_guarded, **cache).result
    assert not was_cached
    found = forked(guarded_before_and_after, tmp_path / "traces", **cache).result
    assert found == ((error, True), [10], error)
