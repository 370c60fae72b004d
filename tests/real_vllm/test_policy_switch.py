"""`tokensan policy` against a real server under load."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil

from tests.real_vllm.rig import V1_17
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, planted


def test_a_loaded_server_goes_from_clamp_to_drop_and_stops_cleanly(tmp_path):
    enough = Event()

    def keep_busy():
        replies = [server.complete(bystander())]
        while not enough.is_set():
            replies.append(server.complete(bystander()))
        return replies

    with Server(V1_17, tmp_path, "clamp") as server, ThreadPoolExecutor() as pool:
        alone = server.complete(bystander()).token_ids
        clients = [pool.submit(keep_busy) for _ in range(3)]
        try:
            assert server.complete(planted("sampled", -7)).status == 200
            switch = ["policy", "drop", "--trace-dir", server.trace.folder]
            subprocess.run([server.rig.program("tokensan"), *switch], check=True)
            assert server.complete(planted("sampled", -7)).status == 500
        finally:
            enough.set()
        replies = [reply for client in clients for reply in client.result()]
        assert all((reply.status, reply.token_ids) == (200, alone) for reply in replies)

        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.exit_status() == 0
        assert len(processes) >= 2 and not any(process.is_running() for process in processes)

    outcomes = [incident["outcome"] for incident in server.trace.incidents()]
    assert outcomes == ["clamped", "request_failed"]
    assert [record["previous"] for record in server.trace.records("policy_switch")] == ["clamp"]
