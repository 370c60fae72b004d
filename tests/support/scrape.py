"""Reads the metrics of a supervisor that a test started."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support import client


def scrape(port):
    """The page, which is empty until the port is open."""
    return client.page(port, "/metrics")


def total(page, name, **labels):
    samples = (each for family in text_string_to_metric_families(page) for each in family.samples)
    wanted = (each for each in samples if each.name == f"tokensan_{name}")
    return sum(each.value for each in wanted if labels.items() <= each.labels.items())
