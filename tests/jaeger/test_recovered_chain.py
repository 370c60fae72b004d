"""An engine dies of the recovered chain, and someone on call looks for it in Jaeger."""

import json
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect

from tests.exporters.traces import CHAIN
from tests.jaeger.tools import Jaeger, chromium
from tests.support import engine
from tests.support.wrapped import TIMEOUT, TOKENSAN, finish, wait_until

SERVICE = "chat"
ROOT = "incident all_masked_logits"
SPANS = [ROOT, "logits_row_broken", *CHAIN]
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "a0f067aa0ba902b7"
expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with Jaeger(tmp_path_factory.mktemp("jaeger") / "log") as running:
        yield running


@pytest.fixture(scope="module")
def crash(jaeger, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crash")
    model = engine.write_tiny_model(folder / "tiny")
    flags = (*engine.defect_flags(model, "recovered-tail"), "--served-model-name", "tiny")
    variables = {"OTEL_SERVICE_NAME": SERVICE, **jaeger.variables}
    with engine.server(model, folder / "trace", *flags, policy="trace", **variables) as server:
        assert server.complete(engine.BYSTANDER).status == 200
        wait_until(
            lambda: jaeger.search(SERVICE, tags=json.dumps({"gen_ai.request.model": "tiny"}))
        )
        while_healthy = jaeger.search(SERVICE)
        headers = {"X-Request-Id": "7f3a", "traceparent": f"00-{TRACE}-{CALLER}-00"}
        server.complete(engine.TRIGGER, headers)
        status = server.process.wait(TIMEOUT)
    wait_until(lambda: any(len(each["spans"]) >= len(SPANS) for each in jaeger.search(SERVICE)))
    return SimpleNamespace(folder=folder, status=status, while_healthy=while_healthy)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1100, "height": 720}) as context:
        context.set_default_timeout(TIMEOUT * 1000)
        yield context.new_page()


def in_order(trace):
    return sorted(trace["spans"], key=lambda span: (span["startTime"], -span["duration"]))


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def expect_the_chain(page):
    expect(page.locator(".span-name .endpoint-name")).to_have_text(SPANS)
    expect(page.locator(".SpanBarRow--errorIcon")).to_have_count(len(SPANS))
    page.locator(".span-name", has_text="set_inputs_first_pass").click()
    page.locator(".AccordianKeyValues--header", has_text="Tags").click()
    value = page.locator(".KeyValueTable--row", has=page.get_by_text("tokensan.value", exact=True))
    expect(value).to_contain_text("-1")


def test_jaeger_listens_on_loopback_only(jaeger):
    assert {each.laddr.ip for each in psutil.Process(jaeger.process.pid).net_connections()} == {
        "127.0.0.1"
    }


def test_a_healthy_service_shows_its_probes(crash):
    spans = [span for trace in crash.while_healthy for span in trace["spans"]]
    assert {span["operationName"] for span in spans} == {"probes_attached"}
    assert any("rotation" in tags(span)["tokensan.attached"] for span in spans)
    assert not any("error" in tags(span) for span in spans)


def test_the_whole_chain_outlives_the_engine_and_joins_the_callers_trace(jaeger, crash):
    assert crash.status != 0
    (trace,) = jaeger.get(f"traces/{TRACE}")
    root, *hops = spans = in_order(trace)
    assert [span["operationName"] for span in spans] == SPANS
    values = [tags(span).get("tokensan.value") for span in hops]
    assert values == [None, str(engine.VOCAB_SIZE), "-1", "-1", "-1"]
    assert all(tags(span)["error"] is True for span in spans)
    assert [span["references"][0]["spanID"] for span in spans] == [CALLER] + [root["spanID"]] * 5
    assert tags(root).items() >= {
        ("gen_ai.request.model", "tiny"),
        ("tokensan.policy", "trace"),
        ("tokensan.outcome", "engine_stopped"),
        ("tokensan.origin", CHAIN[0]),
    }
    assert "min_tokens=10" in tags(root)["tokensan.diagnosis"]


@pytest.mark.parametrize(
    ("tag", "value", "traces"),
    [
        ("gen_ai.request.id", "cmpl-7f3a", [TRACE]),
        ("gen_ai.request.id", "cmpl-other", []),
        ("tokensan.value", str(engine.VOCAB_SIZE), [TRACE]),
        ("tokensan.cause", "all_masked_logits", [TRACE]),
    ],
)
def test_the_incident_is_found_by_its_tags(jaeger, crash, tag, value, traces):
    found = jaeger.search(SERVICE, tags=json.dumps({tag: value}))
    assert [trace["traceID"] for trace in found] == traces


def test_jaeger_has_no_prompt_and_no_valid_id(jaeger, crash):
    traces = jaeger.search(SERVICE)
    assert "sky" not in json.dumps(traces) and "Once upon" not in json.dumps(traces)
    every_tag = [pair for trace in traces for span in trace["spans"] for pair in tags(span).items()]
    ids = [
        each for name, row in every_tag if "_ids" in name and "[" in row for each in json.loads(row)
    ]
    assert set(ids) - {None} == {-1, engine.VOCAB_SIZE}


def test_the_ui_finds_the_request_and_shows_the_chain(jaeger, crash, page):
    page.goto(f"{jaeger.url}/search?service={SERVICE}&limit=20")
    page.get_by_placeholder("error=true").fill("gen_ai.request.id=cmpl-7f3a")
    page.get_by_role("button", name="Find Traces").click()
    expect(page.locator(".ResultItemTitle")).to_have_count(1)
    page.locator(".ResultItemTitle", has_text=ROOT).click()
    expect_the_chain(page)


def test_the_upload_page_opens_the_exported_file(tmp_path, crash, page):
    export = [*TOKENSAN, "export", crash.folder / "trace", "--output", "incidents.json"]
    assert finish(export, tmp_path).returncode == 0
    with Jaeger(tmp_path / "log") as empty:  # so that the chain can only come from the file
        page.goto(f"{empty.url}/search")
        page.get_by_text("JSON File", exact=True).click()
        page.locator("input[type=file]").set_input_files(tmp_path / "incidents.json")
        page.locator(".ResultItemTitle", has_text=ROOT).click()
        expect_the_chain(page)
