"""Reads the metrics of a supervisor that a test started."""

import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def scrape(port):
    """The page, which is empty until the port is open."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
            return response.read().decode()
    except OSError:
        return ""


def total(page, name, **labels):
    samples = (each for family in text_string_to_metric_families(page) for each in family.samples)
    wanted = (each for each in samples if each.name == f"tokensan_{name}")
    return sum(each.value for each in wanted if labels.items() <= each.labels.items())
