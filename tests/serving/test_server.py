"""The four promises on a real `transformers serve --continuous-batching`."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.differential import promises
from tests.differential.promises import FAILED, OK, Sample, Served
from tests.serving import planted
from tests.serving.rows import FAULTS, LONG, NEIGHBOURS, NEW_TOKENS, PAGE, tiny_model
from tests.support import wrapped
from tests.support.client import free_port
from tests.support.programs import V, tokenizer

CLEAN = [*NEIGHBOURS, LONG]
STREAMED = ("bad prompt id", "NaN values of the output", "one-off NaN keys of the output")


class Server:
    def __init__(self, folder, port):
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self.replies = {}

    def is_healthy(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=60).ok
        return False

    def ask(self, name, prompt, temperature=0, stream=False):
        text = " ".join(f"t{each}" for each in prompt)
        body = {"max_tokens": NEW_TOKENS, "temperature": temperature, "stream": stream}
        reply = self.replies[name] = requests.post(
            f"{self.url}/v1/completions",
            json={"prompt": text, **body},
            headers={"x-request-id": name},
            timeout=wrapped.TIMEOUT,
        )
        if not reply.ok:
            return Sample(FAILED, [], [])
        lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
        events = [json.loads(line) for line in lines if line != "[DONE]"]
        words = "".join(each["choices"][0]["text"] for each in events if "choices" in each).split()
        end = FAILED if "error" in events[-1] else OK
        return Sample(end, [int(word[1:]) for word in words], [])

    def wave(self, name, fault, right, stream):
        """Serve a faulty request in the same steps as its neighbours."""
        (self.folder / "plan").write_text(json.dumps(fault.plan(len(NEIGHBOURS) + 1)))
        asked = [(f"{name}/faulty", fault.prompt, fault.temperature, stream)]
        asked += [(f"{name}/{n}", each, 0, n == 1) for n, each in enumerate(NEIGHBOURS)]
        with ThreadPoolExecutor(len(asked)) as clients:
            samples = list(clients.map(lambda each: self.ask(*each), asked))
        rights, expected = [right[-1], *right], [fault.expected, *[None] * len(NEIGHBOURS)]
        return [
            Served(request[0], [sample], [alone], expectation)
            for request, sample, alone, expectation in zip(
                asked, samples, rights, expected, strict=False
            )
        ]

    def afterwards(self, name, right):
        """Serve the same prompts with no fault, from whatever the prefix cache has kept."""
        (self.folder / "plan").write_text("{}")
        names = [f"{name}/later {n}" for n in range(len(CLEAN))]
        return [
            Served(each, [self.ask(each, prompt)], [alone])
            for each, prompt, alone in zip(names, CLEAN, right, strict=True)
        ]


@contextlib.contextmanager
def serving(model, folder, wrap):
    port = free_port()
    command = [sys.executable, planted.__file__, "serve", str(model), "--continuous-batching"]
    command += ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--log-level=warning"]
    command += [f"--cb-block-size={PAGE}", "--cb-num-blocks=40", "--cb-max-batch-tokens=64"]
    variables = {planted.PLAN_FILE: folder / "plan", "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
    with open(folder / "log", "w") as log:
        process = psutil.Popen(
            wrap(command),
            cwd=folder,
            env=wrapped.environment(**variables),
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        server = Server(folder, port)
        wrapped.wait_until(lambda: process.poll() is not None or server.is_healthy())
        assert process.poll() is None, (folder / "log").read_text()
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("model"), tokenizer()
    words.add_tokens([f"t{V}"])  # and the model is not resized
    words.save_pretrained(folder)
    tiny_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("stock"), list) as server:
        yield server


@pytest.fixture(scope="module")
def right(stock):
    samples = [stock.ask("alone", prompt) for prompt in CLEAN]
    assert all(each.end == OK and len(set(each.tokens)) > 2 for each in samples)
    return samples


def test_the_promises_hold(model, right, tmp_path):
    waves = {}
    with serving(model, tmp_path, wrapped.wrapped) as server:
        for stream, names in ((False, FAULTS), (True, STREAMED)):
            for name, fault in ((name, FAULTS[name]) for name in names):
                wave = f"[{name}{', streamed' * stream}]"
                waves[wave] = server.wave(wave, fault, right, stream)
                waves[f"after {wave}"] = server.afterwards(wave, right)
                reply = server.replies[f"{wave}/faulty"]
                assert reply.status_code == (200 if stream else fault.status), reply.text
                assert (f"cause {fault.expected.causes[0]}" in reply.text) == (fault.status != 200)
        assert server.is_healthy()
    explained = wrapped.finish(
        [*wrapped.TOKENSAN, "explain", "--json", "tokensan-traces"], tmp_path
    )
    broken = [each for wave, served in waves.items() for each in promises.harm(wave, served, 0)]
    broken += promises.untruths(waves, json.loads(explained.stdout)["incidents"])
    assert not broken, "\n".join(map(str, broken[:5]))
    assert wrapped.stored(tmp_path, "probe_error") == []


def assert_dies_of(fault, server, right):
    served = server.wave("control", FAULTS[fault], right, stream=False)
    assert [each.promise for each in promises.harm("control", served, 0)] == [3] * len(NEIGHBOURS)
    wrapped.wait_until(lambda: not server.is_healthy())


def test_without_the_guard_one_bad_id_fails_its_neighbours_and_the_server(stock, right):
    assert_dies_of("bad prompt id", stock, right)


@pytest.mark.wide
@pytest.mark.parametrize("fault", ["masked row", "one-off NaN keys of the output"])
def test_without_the_guard_a_broken_row_does_the_same(fault, model, right, tmp_path):
    with serving(model, tmp_path, list) as server:
        assert_dies_of(fault, server, right)
