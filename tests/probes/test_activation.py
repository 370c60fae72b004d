import json
import os
import sys
from importlib.metadata import entry_points

import pytest

from tests.support.wrapped import finish, install_adapter, python, stored, wrapped
from tokensan.probes.attaching.activation import activate_as_plugin

ACTIVATE = "from tokensan.probes.attaching.activation import activate; activate(); activate()"
PLUGIN = "from tokensan.probes.attaching.activation import activate_as_plugin; activate_as_plugin()"
ADAPTER = "def attach(module): print('attached', module.LAST)"
STARTS_WITH = ("attaching.activation", "attaching", "attaching.import_watch", "attaching.targets")


@pytest.fixture
def site(tmp_path):
    (tmp_path / "host.py").write_text("LAST = 'whole'")
    return tmp_path


@pytest.mark.parametrize(
    "steps",
    [
        (ACTIVATE, "import host"),
        ("import host", ACTIVATE),
        (ACTIVATE, "import importlib.util; importlib.util.find_spec('host'); import host"),
        (ACTIVATE, "import host, importlib; importlib.reload(host)"),
    ],
)
def test_an_adapter_gets_its_module_once_and_the_module_keeps_its_loader(site, steps):
    install_adapter(site, "host", ADAPTER)
    result = finish(python(*steps, "print(type(host.__spec__.loader).__name__)"), site)
    assert result.stdout == "attached whole\nSourceFileLoader\n", result.stderr


def test_a_module_that_is_being_imported_is_handed_over_when_it_is_whole(site):
    install_adapter(site, "host", ADAPTER)
    (site / "host.py").write_text(f"{ACTIVATE}\nLAST = 'whole'")
    assert finish(python("import host"), site).stdout == "attached whole\n"


def test_an_adapter_whose_own_import_brings_in_the_target_still_attaches(site):
    install_adapter(site, "host", f"import host\n{ADAPTER}")
    assert finish(python(ACTIVATE, "import their_adapter"), site).stdout == "attached whole\n"


def test_a_failed_import_keeps_its_error_and_is_still_watched(site):
    install_adapter(site, "host", ADAPTER)
    (site / "host.py").write_text("import sys; LAST = sys.ready")
    retry = "try: import host\nexcept AttributeError: import sys; sys.ready = 2; import host"
    assert finish(python(ACTIVATE, retry), site).stdout == "attached 2\n"


def test_it_shares_a_module_with_wrapts_import_hook(site):
    install_adapter(site, "host", ADAPTER)
    theirs = "import wrapt; wrapt.register_post_import_hook(lambda m: print('wrapt'), 'host')"
    result = finish(python(ACTIVATE, theirs, "import host"), site)
    assert sorted(result.stdout.splitlines()) == ["attached whole", "wrapt"]


@pytest.mark.parametrize("source", ["def attach(module): 1 / 0", "1 / 0"])
def test_an_adapters_error_is_reported_and_the_import_goes_on(site, source):
    install_adapter(site, "host", source)
    result = finish(python(ACTIVATE, "import host; print(host.LAST)"), site)
    assert (result.returncode, result.stdout) == (0, "whole\n")
    assert "their_adapter:attach could not attach" in result.stderr
    assert [record["error"] for record in stored(site, "probe_error")] == ["ZeroDivisionError"]


def test_under_strict_an_adapters_error_is_fatal_even_in_an_optional_import(site):
    install_adapter(site, "host", "def attach(module): 1 / 0")
    optional = "try: import host\nexcept Exception: pass\nprint('went on')"
    result = finish(python(ACTIVATE, optional), site, TOKENSAN_STRICT=1)
    assert (result.returncode, result.stdout) == (70, "")
    assert [record["reason"] for record in stored(site, "engine_stopped")] == ["strict"]


def test_the_hook_loads_nothing_slow_into_a_program_that_imports_no_target(site):
    program = python("import sys; print(*sys.modules)")
    plain, hooked = (set(finish(c, site).stdout.split()) for c in (program, wrapped(program)))
    ours = {name for name in hooked if name.startswith("tokensan")}
    probes = {f"tokensan.probes.{name}" for name in STARTS_WITH}
    assert ours == {"tokensan", "tokensan.probes", *probes}
    light = {"sitecustomize", "__future__", "importlib", "warnings"}
    assert {name.partition(".")[0] for name in hooked - plain - ours} <= light


def test_vllm_finds_the_plugin():
    [plugin] = entry_points(group="vllm.general_plugins", name="tokensan")
    assert plugin.load() is activate_as_plugin


def test_the_plugin_changes_nothing_without_a_policy(site):
    install_adapter(site, "host", ADAPTER)
    before = "import os, sys; before = dict(os.environ), list(sys.meta_path)"
    after = "import host; assert before == (dict(os.environ), sys.meta_path)"
    result = finish(python(before, PLUGIN, after), site)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not (site / "tokensan-traces").exists()


def test_a_bad_setting_stops_a_server_that_loads_the_plugin(site):
    result = finish(python(PLUGIN), site, TOKENSAN_POLICY="dorp")
    assert result.returncode == 1
    assert "'dorp'; expected one of drop, clamp, assert, trace" in result.stderr


def test_in_plugin_mode_processes_share_one_run_and_one_folder(site):
    worker = python(PLUGIN, "from tokensan.tracer.write.writer import emit; emit('worker')")
    start = f"import subprocess; subprocess.run({worker!r}, cwd='elsewhere', check=True)"
    (site / "elsewhere").mkdir()
    finish(python(PLUGIN, start), site, TOKENSAN_POLICY="clamp")
    [folder] = (site / "tokensan-traces").iterdir()
    assert [(record["event"], record["run_id"]) for record in stored(folder)] == [
        ("run_start", folder.name),
        ("worker", folder.name),
        ("run_end", folder.name),
    ]


@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize(
    ("listed", "expected"), [(None, None), ("", "tokensan"), ("x,tokensan", "x,tokensan")]
)
def test_vllm_is_told_to_carry_tokensan_to_ray_workers(site, supervised, listed, expected):
    prefixes = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    program = python(PLUGIN, "import json, os; print(json.dumps(dict(os.environ)))")
    variables = {prefixes: "MINE_"} | ({} if listed is None else {"VLLM_PLUGINS": listed})
    command = wrapped(program) if supervised else program
    seen = json.loads(finish(command, site, TOKENSAN_POLICY="drop", **variables).stdout)
    assert (seen[prefixes], seen.get("VLLM_PLUGINS")) == ("MINE_,TOKENSAN_", expected)
    assert os.path.isabs(seen["TOKENSAN_TRACE_DIR"])


@pytest.mark.parametrize(("backend", "expected"), [(" Triton", "1"), ("auto", "None")])
def test_the_triton_backend_is_interpreted_where_there_is_no_gpu(site, backend, expected):
    show = "import os; print(os.environ.get('TRITON_INTERPRET'))"
    command = [sys.executable, "-c", f"{ACTIVATE}; {show}"]
    result = finish(command, site, TOKENSAN_BACKEND=backend, CUDA_VISIBLE_DEVICES="")
    assert result.stdout.strip() == expected


def test_an_sglang_of_another_shape_is_said_to_be_unguarded(tmp_path):
    (managers := tmp_path / "sglang/srt/managers").mkdir(parents=True)
    (managers / "scheduler.py").write_text("class Scheduler: ...")
    command = python("import sglang.srt.managers.scheduler")
    done = finish(wrapped(command), tmp_path)
    assert done.returncode == 0 and "no step is checked" in " ".join(done.stderr.split())
    assert finish(wrapped(command, "--strict"), tmp_path).returncode != 0
