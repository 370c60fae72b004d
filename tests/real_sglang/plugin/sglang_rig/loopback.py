"""Keeps SGLang's search for free ports on 127.0.0.1. By itself it binds every interface."""


def install():
    from sglang.srt.disaggregation import decode
    from sglang.srt.utils import network

    addresses = network._get_addrinfos_for_bind

    def on_loopback(host=None, port=0):
        return addresses(host or "127.0.0.1", port)

    network._get_addrinfos_for_bind = on_loopback
    network._is_port_free_on_both_families = network.is_port_available
    # With the transfer backend `fake`, there is no prefill server and so no address.
    address = decode._bootstrap_addr
    decode._bootstrap_addr = lambda req: address(req) if req.bootstrap_host else ""
