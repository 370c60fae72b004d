"""Keeps SGLang's search for free ports on 127.0.0.1. By itself it binds every interface."""


def install():
    from sglang.srt.utils import network

    addresses = network._get_addrinfos_for_bind

    def on_loopback(host=None, port=0):
        return addresses(host or "127.0.0.1", port)

    network._get_addrinfos_for_bind = on_loopback
    network._is_port_free_on_both_families = network.is_port_available
