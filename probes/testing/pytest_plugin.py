"""The pytest fixture `tokensan`. Every pytest loads this, so it imports the guard only if asked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tokensan.probes.testing.in_process import Activation


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tokensan(policy, **settings): for the fixture `tokensan`")


@pytest.fixture
def tokensan(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Activation]:
    """Guard one test, with a trace folder of its own, and give it `incidents` and `inject`."""
    from tokensan.probes.testing.in_process import activate

    marker = request.node.get_closest_marker("tokensan")
    options = {"policy": "drop", "trace_dir": tmp_path_factory.mktemp("tokensan")}
    if marker is not None:
        options |= dict(zip(["policy"], marker.args, strict=False), **marker.kwargs)
    with activate(**options) as activation:  # type: ignore[arg-type]
        yield activation
