"""The guard is never the outage, and gives nothing away: on real wrapped servers with a defect."""

import contextlib
import json
import re
import resource
import shutil
from types import SimpleNamespace

import openai
import psutil
import pytest
from markdown_it import MarkdownIt

from tests.faults import models
from tests.faults.engine_scenes import NAN_AFTER_ONE_TOKEN
from tests.support.client import free_port
from tests.support.engine import BYSTANDER, TRIGGER, defect_flags
from tests.support.scrape import scrape, total
from tests.support.traces import tokensan
from tests.support.wrapped import TIMEOUT, TOKENSAN, stored, wait_until, wrapped
from tokensan.cli.demo.server import running
from tokensan.engine.tokenizer import Tokenizer
from tokensan.tracer.records import TRACE_FILE_NAME

HOSTILE_ID = '\x1b]0;title\x07\x1b[2J\r\n/../../planted\u202e ``` [link](page) <b>bold</b> "}'
SECRET_PROMPT, SECRET_CHOICE = "Zanzibar quokka marmalade", "xylophone"
SECRET = TRIGGER | {
    "prompt": SECRET_PROMPT,
    "structured_outputs": {"choice": [SECRET_CHOICE]},
    "min_tokens": 12,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.target(tmp_path_factory.mktemp("model"))


@contextlib.contextmanager
def guarded(model, folder, launcher=(), **variables):
    """Its trace is in `folder`/trace, apart from its logs and its temporary files."""
    serve = [*TOKENSAN, "serve", str(model), *defect_flags(model, "recovered-tail"), "--port", "0"]
    (folder / "tmp").mkdir()
    variables |= {"TMPDIR": str(folder / "tmp"), "OMP_NUM_THREADS": "1"}
    command = wrapped([*launcher, *serve], "--trace-dir", folder / "trace")
    with running(command, folder, **variables) as server:
        yield server


def assert_fails_alone(server, body, clean):
    assert server.complete(body).error.startswith("tokensan: ")
    assert server.complete(BYSTANDER).token_ids == clean.token_ids != []


def vanish(trace, engine):
    shutil.rmtree(trace)


def become_unwritable(trace, engine):
    """Permissions would not stop root."""
    shutil.rmtree(trace)
    trace.touch()


def fill_up(trace, engine):
    """No file of the engine's can grow past this, so a line is torn, and the fallback fills too."""
    size = (trace / TRACE_FILE_NAME).stat().st_size + 100
    engine.rlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("mishap", "warning"),
    [(vanish, "vanished"), (become_unwritable, "instead"), (fill_up, "No space left")],
)
def test_serving_and_containment_outlive_the_trace_folder(model, tmp_path, mishap, warning):
    with guarded(model, tmp_path) as server:
        clean = server.complete(BYSTANDER)
        (engine,) = psutil.Process(server.process.pid).children()
        mishap(tmp_path / "trace", engine)
        for _ in range(3):
            assert_fails_alone(server, TRIGGER, clean)
        assert server.health()["blocks_in_use"] == 0
    log = server.log.read_text()
    of_the_model, only = re.findall("tokensan: warning: .*", log)
    assert "embed_tokens" in of_the_model and warning in only
    assert "4 incidents" in log
    assert server.process.returncode == 0


def test_the_breaker_ends_the_run_with_status_70_and_retries_do_not_trip_it(model, tmp_path):
    exits_0_as_vllm_does = ["sh", "-c", '"$@"; exit 0', "sh"]
    with guarded(model, tmp_path, exits_0_as_vllm_does, TOKENSAN_BREAKER="3") as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            for body, kind in (
                (TRIGGER, openai.BadRequestError),
                (NAN_AFTER_ONE_TOKEN, openai.InternalServerError),
            ):
                with pytest.raises(kind) as caught:
                    client.completions.create(model=None, prompt=None, extra_body=body)
                found = tokensan("explain", tmp_path, "--request", caught.value.body["request_id"])
                assert "1 incident for request" in found.stdout
        # The mistake was sent once, and the server's own fault three times.
        causes = [each["cause"] for each in stored(tmp_path, "request_outcome")]
        assert causes == ["all_masked_logits"] + ["nan_logits"] * 3
        for prompt in ("another prompt", "a third"):
            assert server.complete(NAN_AFTER_ONE_TOKEN | {"prompt": prompt}).status == 500
        assert server.process.wait(TIMEOUT) == 70
    assert [stop["reason"] for stop in stored(tmp_path, "engine_stopped")] == ["breaker"]


def outputs_of(model, folder, **variables):
    """All that a run gives its operator, after a faulty request with a secret and a hostile id."""
    port, trace = free_port(), folder / "trace"
    metrics = {"TOKENSAN_METRICS_PORT": str(port), "TOKENSAN_METRICS_HOST": "127.0.0.1"}
    with guarded(model, folder, **metrics, **variables) as server:
        answer = server.complete(SECRET | {"request_id": HOSTILE_ID})
        assert answer.error.startswith("tokensan: ")
        wait_until(lambda: total(scrape(port), "faulty_requests_total"))
        page = scrape(port)
    files = [path.relative_to(folder) for path in folder.rglob("*")]
    assert tokensan("export", trace, "--output", folder / "spans.json").exit_code == 0
    texts = {
        "log": server.log.read_bytes().decode(),
        "trace": (trace / TRACE_FILE_NAME).read_text(),
        "text": tokensan("explain", trace).stdout,
        "json": tokensan("explain", trace, "--json").stdout,
        "markdown": tokensan("explain", trace, "--markdown").stdout,
        "spans": (folder / "spans.json").read_text(),
        "metrics": page,
        "error": answer.error,
    }
    return SimpleNamespace(texts=texts, files=files, log=server.log)


@pytest.fixture(scope="module")
def by_default(model, tmp_path_factory):
    return outputs_of(model, tmp_path_factory.mktemp("default"))


def test_a_hostile_request_id_cannot_drive_a_terminal(by_default):
    for name in ("log", "text", "markdown", "error"):
        text = by_default.texts[name]
        assert ("planted" in text) == (name != "markdown"), name
        assert not re.search("[\x1b\x07\u202e]|^/\\.\\./", text, re.MULTILINE), name


def test_a_hostile_request_id_comes_back_whole_from_json(by_default):
    from_log = tokensan("explain", by_default.log, "--json").stdout
    for report in (by_default.texts["json"], from_log):
        ids = [incident["request_id"] for incident in json.loads(report)["incidents"]]
        assert ids == [None, f"cmpl-{HOSTILE_ID}"]  # the first is the model's overflowed embedding
    traces = json.loads(by_default.texts["spans"])["data"]
    tags = [tag["value"] for trace in traces for span in trace["spans"] for tag in span["tags"]]
    assert any("planted" in str(tag) for tag in tags)


def test_a_hostile_request_id_is_no_markup_no_label_and_no_path(by_default):
    def has_markup(text):
        return re.search('href="page"|<b>', MarkdownIt().render(text))

    assert has_markup(HOSTILE_ID) and not has_markup(by_default.texts["markdown"])
    assert "planted" not in by_default.texts["metrics"] + str(by_default.files)


def leaks(model, outputs):
    """The outputs that hold a word of the request, or three of its prompt's ids in a row."""
    ids = Tokenizer(model, models.VOCAB_SIZE, frozenset()).encode(SECRET_PROMPT)
    runs = (rf"\b{a}\D+{b}\D+{c}\b" for a, b, c in zip(ids, ids[1:], ids[2:], strict=False))
    pattern = "|".join([*SECRET_PROMPT.split(), SECRET_CHOICE, *runs])
    return {name for name, text in outputs.texts.items() if re.search(pattern, text)}


def valid_ids(outputs):
    records = map(json.loads, outputs.texts["trace"].splitlines())
    rows = [row for record in records for name, row in record.items() if "_ids" in name and row]
    return [id_ for row in rows for id_ in row if id_ in range(models.VOCAB_SIZE)]


def test_the_users_text_and_ids_are_in_no_output_unless_asked_for(model, by_default, tmp_path):
    assert (leaks(model, by_default), valid_ids(by_default)) == (set(), [])
    asked = outputs_of(model, tmp_path, TOKENSAN_RECORD_IDS="1")
    assert "trace" in leaks(model, asked) and valid_ids(asked)
