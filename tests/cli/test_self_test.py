import contextlib
import re
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import GridExecutor

from tests.support.wrapped import finish, python
from tokensan.cli.doctor import self_test as checks
from tokensan.kernels.guard import trials


def self_test(folder, *preparation):
    """Returns the exit status, the table's rows by check, and all that was printed."""
    program = python(*preparation, "from tokensan.cli.main import main; main()")
    result = finish([*program, "doctor", "--self-test"], folder, CUDA_VISIBLE_DEVICES="")
    rows = [each.split("|")[1:3] for each in result.stdout.splitlines() if each.startswith("| ")]
    return result.returncode, {check.strip(): text.strip() for check, text in rows[1:]}, result


def test_the_self_test_says_what_it_could_not_run_without_a_gpu(tmp_path):
    status, table, result = self_test(tmp_path)
    assert (status, result.stderr) == (0, "")
    assert result.stdout.startswith("No GPU: the kernels run in Triton's interpreter")
    assert {check.partition(",")[0] for check, text in table.items() if text == "ok"} == {
        *("check_ids", "check_lookup", "check_sampled", "scan_logits", "check_hidden_states")
    }
    assert [check for check, text in table.items() if text != "ok"] == [
        *("the same in a replayed graph", "a step adds no sync", "time for a step")
    ]
    assert list(tmp_path.iterdir()) == []


def test_the_self_test_names_a_kernel_that_misses_its_fault(tmp_path):
    blind = """
        import os; os.environ["TRITON_INTERPRET"] = "1"
        from tokensan.kernels.guard.triton_kernels import TritonKernels
        TritonKernels.check_lookup = lambda self, site, ids, bound, owned: (ids, False)
    """
    status, table, result = self_test(tmp_path, blind)
    assert status == 1
    assert {check: text for check, text in table.items() if "FAILED" in text} == dict.fromkeys(
        ["check_lookup, int32", "check_lookup, int64"],
        "FAILED with repair none: its finding did not reach the host",
    )
    assert result.stdout.endswith("2 problems found\n")


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these checks for real")
class TestChecksThatNeedAGpu:
    """They run here against a stand-in for CUDA, whose capture only lists the Triton launches."""

    cpu = torch.device("cpu")

    @pytest.fixture(autouse=True)
    def graph_class(self, monkeypatch):
        launch = GridExecutor.__call__

        class Graph(list):
            def replay(self):
                for arguments in self:
                    launch(*arguments)

        @contextlib.contextmanager
        def capture(graph):
            with mock.patch.object(GridExecutor, "__call__", lambda *args: graph.append(args)):
                yield

        for name, stand_in in {"CUDAGraph": Graph, "graph": capture}.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        for name in ("synchronize", "set_sync_debug_mode"):
            monkeypatch.setattr(torch.cuda, name, lambda *args: None)
        for name in ("_VOCAB", "_TIMED_STEPS", "_TIMED_ROUNDS"):
            monkeypatch.setattr(checks, name, 1)
        return Graph

    def replayed(self):
        every = trials.trials()
        return {trials.failure(each, self.cpu, run=checks._replay) for each in every}

    def test_each_trial_passes_in_a_replayed_graph(self):
        assert self.replayed() == {None}

    def test_control_a_graph_that_replays_nothing_fails_them(self, graph_class):
        graph_class.replay = lambda self: None
        assert self.replayed() == {"its finding did not reach the host"}

    def test_a_clean_step_runs_and_is_timed(self):
        assert checks._forbid_syncs(checks._clean_step(self.cpu, 2)[0]) == "ok"
        assert re.match(r"\d+ us to launch; \d+ us on the GPU", checks._times(self.cpu, 2))
