"""A real Jaeger and a real Chromium, both kept to 127.0.0.1."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.client import fetch, page
from tests.support.wrapped import wait_until

_TOOLS = Path(__file__).resolve().parents[2] / ".tools"
_FOLDERS = (_TOOLS / "jaeger/bin", _TOOLS / "promtool/usr/bin", os.environ["PATH"])
_TCP_FLAGS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
)
_OTLP_FLAGS = ("collector.otlp.grpc.host-port", "collector.otlp.http.host-port")  # later releases
_UDP_FLAGS = tuple(
    f"processor.{name}.server-host-port"
    for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
)
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find(*names):
    path = os.pathsep.join(map(str, _FOLDERS))
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


class Jaeger(contextlib.ExitStack):
    def __init__(self, log):
        super().__init__()
        program = find("jaeger-all-in-one")
        assert program, "no jaeger-all-in-one: run `make test-jaeger`"
        known = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
        flags = (*_TCP_FLAGS, *_OTLP_FLAGS, *_UDP_FLAGS)
        places = _free_addresses([flag for flag in flags if f"--{flag} " in known])
        self.url = f"http://{places['query.http-server.host-port']}"
        self._port = self.url.rpartition(":")[2]
        self.variables = {
            "OTEL_TRACES_EXPORTER": "zipkin",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": (
                f"http://{places['collector.zipkin.host-port']}/api/v2/spans"
            ),
        }
        self.process = subprocess.Popen(
            [program, *(f"--{flag}={place}" for flag, place in places.items())],
            # It would send spans of its own queries to the default agent port, which is not ours.
            env={"JAEGER_DISABLED": "true", "OTEL_TRACES_SAMPLER": "always_off"},
            stdout=self.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        self.callback(self.process.wait)
        self.callback(self.process.kill)
        try:
            wait_until(lambda: self.process.poll() is not None or page(self._port, "/api/services"))
            assert self.process.poll() is None, log.read_text()
        except BaseException:
            self.close()
            raise

    def get(self, path, **query):
        with fetch(self._port, f"/api/{path}", query=query) as response:
            return json.load(response)["data"] or []

    def search(self, service, **query):
        return self.get("traces", service=service, limit=100, **query)


def _free_addresses(flags):
    with contextlib.ExitStack() as stack:
        places = {}
        for flag in flags:
            kind = socket.SOCK_DGRAM if flag in _UDP_FLAGS else socket.SOCK_STREAM
            held = stack.enter_context(socket.socket(type=kind))
            held.bind(("127.0.0.1", 0))
            places[flag] = f"127.0.0.1:{held.getsockname()[1]}"
        return places


@contextlib.contextmanager
def chromium():
    program = find("chromium", "chromium-browser", "google-chrome")
    assert program, "no Chromium: run `make test-jaeger`"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS)
        with contextlib.closing(browser):
            yield browser
