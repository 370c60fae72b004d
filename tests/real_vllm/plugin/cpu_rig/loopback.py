"""Keeps the TCP stores of data parallelism on 127.0.0.1. PyTorch's listen on every interface."""

import socket

from torch.distributed import TCPStore


def install():
    from vllm.distributed import utils

    utils.TCPStore = _store


def _store(host_name, port, **options):
    if options.get("is_master") and "master_listen_fd" not in options:
        listener = socket.create_server(("127.0.0.1", port))
        port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
    return TCPStore(host_name, port, **options)
