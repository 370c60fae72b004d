"""The example adapter, on its example engine."""

import runpy
from pathlib import Path

import pytest
import torch

from tests.support.forked import forked
from tests.support.traces import assemble

TOY = Path(__file__).parents[2] / "examples" / "toy_engine"
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture
def toy(tmp_path):
    """Lays out the example as pip would install it; `toy(policy, sabotage)` runs it."""
    section = '[project.entry-points."tokensan.adapters"]\n'
    entries = (TOY / "pyproject.toml").read_text().partition(section)[2].partition("\n\n")[0]
    metadata = tmp_path / "toy_engine-1.0.dist-info"
    metadata.mkdir()
    (metadata / "entry_points.txt").write_text("[tokensan.adapters]\n" + entries.replace('"', ""))
    (tmp_path / "toy_engine.py").write_text((TOY / "toy_engine.py").read_text())

    def run(policy=None, sabotage="", program=serve, **variables):
        (tmp_path / "toy_adapter.py").write_text((TOY / "toy_adapter.py").read_text() + sabotage)
        return forked(program, policy=policy, path=[str(tmp_path)], **variables)

    return run


def serve():
    import toy_engine

    engine = toy_engine.Engine()
    plain, impossible = toy_engine.Job([1, 2]), toy_engine.Job([3], list(range(engine.vocab_size)))
    engine.running.update(plain=plain, impossible=impossible)
    while engine.running:
        engine.step()
    return plain.output, impossible.error


@pytest.fixture(scope="module")
def alone():
    with torch.random.fork_rng():
        module = runpy.run_path(str(TOY / "toy_engine.py"))
        engine, job = module["Engine"](), module["Job"]([1, 2])
    engine.running["plain"] = job
    while engine.running:
        engine.step()
    return job.output


def test_unguarded_one_job_ends_the_example_engine(toy):
    assert type(toy().error) is IndexError


@BACKENDS
def test_the_example_adapter_fails_only_that_job(toy, alone, backend):
    run = toy("drop", TOKENSAN_BACKEND=backend)
    output, error = run.result
    assert output == alone
    assert "all_masked_logits" in error
    (incident,) = assemble(run.records)
    assert (incident.request_id, incident.outcome) == ("impossible", "request_failed")


def test_the_example_adapter_follows_the_id_to_the_crash_under_trace(toy):
    run = toy("trace")
    assert type(run.error) is IndexError
    (incident,) = assemble(run.records)
    assert (incident.value, incident.outcome) == (32, "engine_stopped")
    assert incident.hops[-1]["event"] == "embed_input_ids_out_of_range"


BROKEN_PROBES = """
def explode(call):
    raise ZeroDivisionError
PROBES.append(Probe("extra", "toy_engine", "Engine.forward", before=explode, after=explode))
"""


def test_an_error_in_an_adapters_probe_never_reaches_the_engine(toy, alone):
    run = toy("drop", BROKEN_PROBES)
    assert run.result[0] == alone
    assert {record["error"] for record in run.events("probe_error")} == {"ZeroDivisionError"}


BROKEN_LISTENER = "from tokensan.probes import add_listener\nadd_listener(lambda record: 1 / 0)\n"
BROKEN_LOOKUP = """
import functools
ADAPTER.session = functools.partial(ADAPTER.session, find_request=lambda name: 1 / 0)
"""


@pytest.mark.parametrize("sabotage", [BROKEN_LISTENER, BROKEN_LOOKUP])
def test_a_fault_is_contained_though_the_code_that_describes_it_fails(toy, alone, sabotage):
    run = toy("drop", sabotage)
    output, error = run.result
    assert (output, bool(error)) == (alone, True)
    assert run.events("probe_error")


@pytest.mark.parametrize("sabotage", ["1 / 0\n", "def ADAPTER(module): 1 / 0\n"])
def test_an_adapter_that_cannot_attach_leaves_the_last_line_of_defence(toy, sabotage):
    run = toy("clamp", sabotage)
    assert len(run.result[0]) == 4
    assert [record["probe"] for record in run.events("probe_error")] == ["toy_adapter:ADAPTER"]
    assert {hop["event"] for hop in run.hops} == {"embed_input_ids_out_of_range"}


def test_the_example_adapter_is_short():
    assert len((TOY / "toy_adapter.py").read_text().splitlines()) <= 50


def impossible():
    import toy_engine

    return toy_engine.Job([3], list(range(toy_engine.Engine.vocab_size)))


def serve_two_engines():
    """The second engine takes a whole step between the first one's sampling and its delivery."""
    import toy_engine

    first, second = toy_engine.Engine(), toy_engine.Engine()
    victim, namesake = impossible(), toy_engine.Job([1, 2])
    first.running["job"], second.running["job"] = victim, namesake
    deliver = first.deliver
    first.deliver = lambda *arguments: (second.step(), deliver(*arguments))
    first.step()
    while second.running:
        second.step()
    return victim.output, victim.error, namesake.output, namesake.error


@BACKENDS
def test_two_engines_keep_their_own_verdicts(toy, alone, backend):
    run = toy("drop", program=serve_two_engines, TOKENSAN_BACKEND=backend)
    output, error, *of_namesake = run.result
    assert (output, of_namesake) == ([], [alone, None])
    assert "all_masked_logits" in error
    assert [incident.outcome for incident in assemble(run.records)] == ["request_failed"]


def serve_one_name_twice():
    import toy_engine

    engine, jobs = toy_engine.Engine(), [impossible(), impossible()]
    for job in jobs:
        engine.running["job"] = job
        engine.step()
    return [bool(job.error) for job in jobs]


@BACKENDS
def test_a_request_id_that_is_used_again_has_a_fault_of_its_own(toy, backend):
    run = toy("drop", program=serve_one_name_twice, TOKENSAN_BACKEND=backend)
    assert run.result == [True, True]
    found = [(each.is_notice, each.outcome) for each in assemble(run.records)]
    assert found == [(False, "request_failed")] * 2


def serve_detached():
    import toy_engine  # noqa: F401, I001
    import toy_adapter

    toy_adapter.ADAPTER.detach()
    return serve()


def test_a_detached_adapter_fails_no_request(toy):
    run = toy("trace", program=serve_detached)
    assert type(run.error) is IndexError
    assert {hop["event"] for hop in run.hops} == {"embed_input_ids_out_of_range"}
