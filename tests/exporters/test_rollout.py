"""The operator's guide, followed on a defective server under load."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.exporters.collectors import Collector
from tests.support import engine
from tests.support.client import free_port
from tests.support.scrape import scrape, total
from tests.support.wrapped import TIMEOUT, TOKENSAN, finish, wait_until

CLIENTS = 3


def test_a_server_under_load_goes_from_clamp_to_drop_and_no_bystander_fails(tmp_path):
    model, folder, port = engine.write_tiny_model(tmp_path / "tiny"), tmp_path / "run", free_port()
    flags = engine.defect_flags(model, "recovered-tail")
    done, answers = threading.Event(), []

    def bystander():
        while not done.is_set():
            answers.append(server.complete(engine.BYSTANDER))

    def provoke_amid_traffic():
        answer, so_far = server.complete(engine.TRIGGER), len(answers)
        wait_until(lambda: len(answers) >= so_far + CLIENTS)
        return answer

    def switch(policy):
        return finish([*TOKENSAN, "policy", policy, "--trace-dir", folder], tmp_path).stdout

    with (
        Collector("grpc") as collector,
        engine.server(
            model,
            folder,
            *flags,
            policy="clamp",
            TOKENSAN_METRICS_PORT=str(port),
            **collector.variables,
        ) as server,
    ):
        alone = server.complete(engine.BYSTANDER)
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(bystander) for _ in range(CLIENTS)]
            try:
                provoke_amid_traffic()
                assert "switched from clamp to drop" in switch("drop")
                assert provoke_amid_traffic().status == 400
            finally:
                done.set()
        assert [client.exception() for client in clients] == [None] * CLIENTS
        assert len(alone.token_ids) == engine.BYSTANDER["max_tokens"]
        assert {(each.status, *each.token_ids) for each in answers} == {(200, *alone.token_ids)}

        wait_until(lambda: len(collector.named("incident")) == 2)
        told = [span.tags for span in collector.named("incident")]
        assert [(tags["tokensan.policy"], tags["tokensan.outcome"]) for tags in told] == [
            ("clamp", "clamped"),
            ("drop", "request_failed"),
        ]
        (switched,) = collector.named("policy_switch")
        assert switched.tags["tokensan.previous"] == "clamp"
        page = scrape(port)
        assert total(page, "policy", policy="drop") == 1
        assert total(page, "faulty_requests_total", cause="all_masked_logits") == 2
        assert total(page, "faulty_requests_total", cause="nan_logits") == 0  # nobody is paged

        # The control: with repairs off, the same request kills the server.
        switch("trace")
        server.complete(engine.TRIGGER)
        assert server.process.wait(TIMEOUT) != 0
