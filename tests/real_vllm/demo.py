"""One ordinary request against the official vLLM 0.17.1: first unguarded, then under tokensan."""

import json
import sys
import tempfile
from pathlib import Path

from tests.real_vllm.checkpoints import ADVISORY_VOCAB
from tests.real_vllm.rig import V1_17
from tests.real_vllm.servers import Server
from tests.real_vllm.traffic import bystander, trigger_a
from tests.support.rigs import CHECKOUT

OPTIONS = {"drafter": "draft_model", "vocab": ADVISORY_VOCAB}


def describe(who, reply):
    result = "an error" if reply.error else f"{len(reply.token_ids)} tokens"
    print(f"  {who:<22}HTTP {reply.status}, {result}")


def send_both(server, faulty):
    streamed, failed = server.complete_beside(bystander(max_tokens=100), faulty)
    describe("that request", failed)
    describe("another user's stream", streamed)
    return streamed


def main():
    sys.stdout.reconfigure(line_buffering=True)
    (CHECKOUT / "tokensan-demo").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="vllm-", dir=CHECKOUT / "tokensan-demo"))
    for name in ("unguarded", "guarded"):
        (folder / name).mkdir()
    faulty = trigger_a()
    print("vLLM 0.17.1 on the CPU, with a tiny random model and a draft model. The request:")
    print(f"  {json.dumps(faulty)}")

    print("\n$ vllm serve ...")
    with Server(V1_17, folder / "unguarded", **OPTIONS) as server:
        if not send_both(server, faulty).error:
            sys.exit(f"the unguarded server survived; its log is {server.log}")
        print(f"  {'the server':<22}exited with status {server.exit_status()}")

    print("\n$ tokensan run -- vllm serve ...")
    with Server(V1_17, folder / "guarded", "drop", **OPTIONS) as server:
        if send_both(server, faulty).error:
            sys.exit(f"the guarded server failed; its log is {server.log}")
        describe("a later request", server.complete(bystander()))

    print(f"\n$ tokensan explain {server.trace.folder.relative_to(CHECKOUT)}")
    print(server.trace.explain(), end="")


if __name__ == "__main__":
    main()
