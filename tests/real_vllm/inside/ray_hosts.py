"""Runs in a rig, in new namespaces: two Ray hosts on loopback, then a command on the first.

Ray looks up outside addresses as it starts, so this refuses to run where any could be reached.
Each host has its own name, and its own disk behind the path `trace`.
"""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
from pathlib import Path

HEAD, OTHER = "127.0.0.2", "127.0.0.3"  # Ray would swap 127.0.0.1 for an outward address.
ADDRESS = f"{HEAD}:6379"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def raise_loopback():
    with open("/proc/net/route") as routes, socket.socket() as any_socket:
        if len(routes.readlines()) > 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
            sys.exit("this network namespace has more than loopback")
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def on_host(name, *command):
    Path(name).mkdir(exist_ok=True)
    enter = 'mount --bind "$0" trace && hostname "$0" && exec "$@"'
    subprocess.run(["unshare", "--mount", "--uts", "sh", "-c", enter, name, *command], check=True)


def main():
    raise_loopback()
    Path("trace").mkdir()
    # Ray's sockets need a short path. This one is gone with the namespace.
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    os.environ |= {
        "RAY_ADDRESS": ADDRESS,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": "/dev/shm",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    node = [Path(sys.executable).with_name("ray"), "start", "--disable-usage-stats"]
    node += ["--num-cpus=0", '--resources={"NPU": 1}', "--object-store-memory=80000000"]
    on_host("host-a", *node, f"--node-ip-address={HEAD}", "--head", "--include-dashboard=false")
    on_host("host-b", *node, f"--node-ip-address={OTHER}", f"--address={ADDRESS}")
    on_host("host-a", *sys.argv[1:])


if __name__ == "__main__":
    main()
