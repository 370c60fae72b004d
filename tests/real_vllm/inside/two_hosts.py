"""Runs in new namespaces: one vLLM server on two hosts, which share nothing but a cable and a disk.

Its arguments are the server's command. It sends the requests of `job.json`, and writes the replies.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.client import fetch

FIRST, SECOND = "10.77.0.1", "10.77.0.2"
ON_THE_SECOND = ["ip", "netns", "exec", "second"]


def lay_the_cable():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network namespace has more than loopback")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    commands = ["ip netns add second", "ip link add cable type veth peer cable netns second"]
    for ip, address in (("ip", FIRST), ("ip -n second", SECOND)):
        commands += [f"{ip} address add {address}/24 dev cable"]
        commands += [f"{ip} link set {link} up" for link in ("lo", "cable")]
    for command in commands:
        subprocess.run(command.split(), check=True)


def ask(path, body=None):
    with fetch(8000, path, body) as response:
        return response.status, response.read().decode()


def main():
    lay_the_cable()
    hosts = []
    for rank, (where, address) in enumerate((([], FIRST), (ON_THE_SECOND, SECOND))):
        flags = ["--nnodes", "2", "--node-rank", str(rank), "--master-addr", FIRST]
        flags += ["--headless"] if rank else ["--host", "127.0.0.1"]
        environment = os.environ | {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": "cable"}
        hosts.append(subprocess.Popen([*where, *sys.argv[1:], *flags], env=environment))
    while True:
        if any(host.poll() is not None for host in hosts):
            sys.exit("a host has ended")
        try:
            ask("/health")
            break
        except OSError:
            time.sleep(0.3)
    replies = [ask("/v1/completions", body) for body in json.loads(Path("job.json").read_text())]
    Path("replies.json").write_text(json.dumps(replies))


if __name__ == "__main__":
    main()
