"""SGLang's three entry points as real commands, with the rest of tokensan around them."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.jaeger.tools import Jaeger
from tests.real_sglang.servers import (
    RIG,
    Server,
    V,
    bystander,
    engine_options,
    environment,
    request,
)
from tests.real_vllm.rig import PATIENCE, Trace, stop
from tests.support import rigs
from tests.support.client import free_port
from tests.support.scrape import scrape, total
from tests.support.wrapped import wait_until

TOKENSAN, PYTHON = RIG.program("tokensan"), RIG.program("python")
OFFLINE = """
import json, sys, sglang

if __name__ == "__main__":
    engine = sglang.Engine(**json.loads(sys.argv[1]))
    greedy = {"temperature": 0, "max_new_tokens": 4}
    outputs = engine.generate(input_ids=[[5, 6], [5, 1024]], sampling_params=greedy)
    print("ended:", *(each["meta_info"]["finish_reason"]["type"] for each in outputs))
    engine.shutdown()
"""


@contextlib.contextmanager
def serving(command, folder, policy, **options):
    with contextlib.ExitStack() as cleanup:

        def launch(log, variables, flags):
            process = RIG.start([*command, *flags], folder, log, **variables)
            cleanup.callback(stop, process)
            return process.pid

        yield Server(launch, folder, policy, **options)


def finish(command, folder, **variables):
    variables = RIG.environment(folder, **environment(folder), **variables)
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=PATIENCE
    )


def test_sglang_serve_gives_metrics_a_trace_in_jaeger_and_a_replay(tmp_path):
    port = free_port()
    wrapper = [TOKENSAN, "run", "--record-ids", "--metrics-port", str(port), "--"]
    command = [*wrapper, RIG.program("sglang"), "serve"]
    with Jaeger(tmp_path / "jaeger.log") as jaeger:
        variables = jaeger.variables | {"OTEL_SERVICE_NAME": "chat", "SGLANG_PLUGINS": "sglang_rig"}
        with serving(command, tmp_path, "drop", variables=variables) as server:
            assert server.listening_addresses() == {"127.0.0.1"}
            faulty = request(regex="(yes|no)", min_new_tokens=8, presence_penalty=0.5)
            assert server.run(faulty)[0].status == 400
            wait_until(lambda: total(scrape(port), "faulty_requests_total") == 1)
            tags = json.dumps({"tokensan.request_id": faulty["rid"]})
            wait_until(lambda: jaeger.search("chat", tags=tags))

            url = f"http://127.0.0.1:{server.port}"
            replay = [TOKENSAN, "replay", server.trace.folder, "--url", url, "--check", "--shrink"]
            done = finish(replay, tmp_path)
    assert done.returncode == 1 and "the fault came back" in done.stdout, done.stderr
    assert "regex" in done.stdout and "presence_penalty" not in done.stdout


def test_the_variable_alone_guards_launch_server_whose_ranks_switch_policy_together(tmp_path):
    command, enough = [PYTHON, "-m", "sglang.launch_server"], Event()

    def keep_busy():
        replies = server.run(bystander())
        while not enough.is_set():
            replies += server.run(bystander())
        return replies

    with serving(command, tmp_path, "clamp", tp_size=2) as server, ThreadPoolExecutor() as pool:
        (alone,) = server.tokens(bystander())
        clients = [pool.submit(keep_busy) for _ in range(2)]
        try:
            assert server.run(request(f"sampled,{V},3"))[0].status == 200
            done = finish(
                [TOKENSAN, "policy", "drop", "--trace-dir", server.trace.folder], tmp_path
            )
            assert done.returncode == 0, done.stderr
            assert server.run(request(f"sampled,{V},3"))[0].status == 500
        finally:
            enough.set()
        assert all(each.token_ids == alone for client in clients for each in client.result())
    assert [each["outcome"] for each in server.trace.incidents()] == ["clamped", "request_failed"]


def test_an_offline_engine_marks_its_failed_request(tmp_path):
    (tmp_path / "offline.py").write_text(OFFLINE)
    command = [PYTHON, "offline.py", json.dumps(engine_options())]
    done = finish([TOKENSAN, "run", "--trace-dir", "trace", "--", *command], tmp_path)
    assert "ended: length abort" in done.stdout, done.stderr
    assert len(Trace(RIG, tmp_path / "trace").incidents()) == 1


@pytest.mark.wide
def test_a_stock_offline_engine_loses_the_whole_batch(tmp_path):
    (tmp_path / "offline.py").write_text(OFFLINE)
    done = finish([PYTHON, "offline.py", json.dumps(engine_options())], tmp_path)
    assert "ended:" not in done.stdout and "IndexError" in done.stderr


def test_a_bad_setting_stops_sglang(tmp_path):
    load = "from sglang.srt.plugins import load_plugins; load_plugins()"
    variables = {"TOKENSAN_POLICY": "dorp", "SGLANG_PLUGINS": "tokensan"}
    done = finish([PYTHON, "-c", load], tmp_path, **variables)
    assert done.returncode == 1 and "dorp" in done.stderr.splitlines()[-1]


def test_doctor_finds_every_probe(tmp_path):
    done = finish([TOKENSAN, "doctor", "--check"], tmp_path)
    assert done.returncode == 0, done.stdout
    section = done.stdout.partition("\nSGLang\n")[2]
    assert "future tokens" in section and "does not attach" not in section


def test_without_a_policy_nothing_is_patched(start):
    server = start()
    assert server.run(request())[0].status == 200
    assert "tokensan" not in server.log.read_text()


def test_installing_tokensan_changes_no_package():
    rig = rigs.RIGS / RIG.version
    before, after = json.loads((rig / "packages.json").read_text()), rigs.installed_packages(rig)
    assert before["sglang"] == "1.0.1" and "tokensan" in after.keys() - before.keys()
    assert {name: after.get(name) for name in before} == before
