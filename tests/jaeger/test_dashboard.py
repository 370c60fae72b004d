"""The shipped scrape configuration, and each query of the dashboard, on a real Prometheus."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest
import requests

from tests.jaeger.tools import find
from tests.support.client import free_port
from tests.support.wrapped import FAULTS, python, running, wait_until, wrapped

FOLDER = Path(__file__).resolve().parents[2] / "examples/monitoring"
POD = python(
    FAULTS,
    """
    import itertools, time
    from tokensan.tracer.write.heartbeat import Progress, start_heartbeat
    start_heartbeat("vllm", fault, lambda scheduler: Progress(True, {0}))
    emit(Event.PROBES, adapter="vLLM", mode="guard", attached=["a"], missing={"logits": "gone"})
    for number in itertools.count():
        fault(str(number))
        emit(Event.PROBE_ERROR, probe=str(number))
        time.sleep(0.3)
    """,
)


def test_the_scrape_configuration_is_valid(tmp_path):
    promtool = find("promtool") or pytest.skip("no promtool")
    # Debian builds Prometheus without Kubernetes discovery.
    discovery = "    kubernetes_sd_configs:\n      - role: pod\n"
    path = tmp_path / "prometheus.yml"
    path.write_text((FOLDER / path.name).read_text().replace(discovery, ""))
    subprocess.run([promtool, "check", "config", "--syntax-only", path], check=True)


def test_every_panel_shows_a_faulty_pod(tmp_path):
    prometheus = find("prometheus") or pytest.skip("no Prometheus")
    pod, port = f"127.0.0.1:{free_port()}", free_port()
    # With no job for Kubernetes, so that only our own pod is asked.
    static = (FOLDER / "prometheus.yml").read_text().partition("  - job_name: tokensan-pods")[0]
    (tmp_path / "prometheus.yml").write_text(
        static.replace("127.0.0.1:9464", pod).replace("15s", "1s")
    )
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def series(query):
        query = query.replace("$job", ".+").replace("$__rate_interval", "1m")
        with contextlib.suppress(requests.RequestException), requests.Session() as session:
            session.trust_env = False
            answer = session.get(
                f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}
            ).json()
            assert answer["status"] == "success", answer
            return [each["metric"] for each in answer["data"]["result"]]

    with (
        running(wrapped(POD, "--metrics-port", pod.partition(":")[2]), tmp_path),
        running([prometheus, *flags], tmp_path),
    ):
        shown = {}
        for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]:
            (target,) = panel["targets"]
            wait_until(lambda target=target: series(target["expr"]))
            shown[panel["title"]] = [
                each[target["legendFormat"].strip("{}")] for each in series(target["expr"])
            ]
    assert [*shown.values()] == [["nan_logits"], [pod], ["request_failed"], ["drop"], *[[pod]] * 3]
