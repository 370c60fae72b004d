from tests.support.wrapped import TOKENSAN, finish, install_adapter, python
from tokensan.probes.targets import TARGETS
from tokensan.probes.vllm.adapter import PARTS


def line(result, name):
    (found,) = [each for each in result.stdout.splitlines() if each.startswith(f"  {name}  ")]
    return found.removeprefix(f"  {name}").strip()


def test_a_sound_installation_has_no_problem_and_is_left_as_it_was(tmp_path):
    result = finish([*TOKENSAN, "doctor", "--check"], tmp_path, TOKENSAN_POLICY="Clamp")
    assert (result.returncode, result.stderr) == (0, "")
    assert line(result, "policy") == "clamp"
    assert f"  {'torch':<26} attaches" in result.stdout
    assert "tokensan-traces: writable" in line(result, "trace folder")
    assert list(tmp_path.iterdir()) == []


def test_each_problem_is_named_and_fails_the_check(tmp_path):
    install_adapter(tmp_path, "colorsys", "def attach(module): module.no_such_function")
    (tmp_path / "file").touch()
    variables = {"PYTHONPATH": tmp_path, "TOKENSAN_TRACE_DIR": tmp_path / "file" / "traces"}
    result = finish([*TOKENSAN, "doctor", "--check"], tmp_path, **variables)
    assert result.returncode == 1
    assert line(result, "colorsys").startswith("does not attach: AttributeError")
    assert "not writable (Not a directory)" in line(result, "trace folder")
    assert result.stdout.endswith("2 problems found\n")


def test_every_module_that_a_vllm_probe_is_meant_for_is_watched():
    assert {probe.module for probes in PARTS.values() for probe in probes} <= TARGETS.keys()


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
        *("check_ids", "check_lookup", "check_sampled", "scan_logits")
    }
    assert [check for check, text in table.items() if text != "ok"] == [
        *("the same in a replayed graph", "a step adds no sync", "time for a step")
    ]
    assert list(tmp_path.iterdir()) == []


def test_the_self_test_names_a_kernel_that_misses_its_fault(tmp_path):
    blind = """
        import os; os.environ["TRITON_INTERPRET"] = "1"
        from tokensan.kernels.guard_triton import TritonKernels
        TritonKernels.check_lookup = lambda self, site, ids, bound, owned: (ids, False)
    """
    status, table, result = self_test(tmp_path, blind)
    assert status == 1
    assert {check: text for check, text in table.items() if "FAILED" in text} == dict.fromkeys(
        ["check_lookup, int32", "check_lookup, int64"],
        "FAILED with repair none: its finding did not reach the host",
    )
    assert result.stdout.endswith("2 problems found\n")
