import pytest
import torch

from tests.support.engine import write_tiny_model


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and lose much on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    """Engine options for each drafter. They share `model`'s first layer, so are often right."""
    smaller = write_tiny_model(tmp_path_factory.mktemp("draft"), layers=1)
    head = write_tiny_model(tmp_path_factory.mktemp("head"), layers=1, head=True)
    return {
        None: {},
        "draft_model": {"draft_model": smaller},
        "eagle": {"draft_model": head, "speculative_method": "eagle"},
        "ngram": {"speculative_method": "ngram"},
    }


@pytest.fixture(params=[None, "draft_model", "eagle", "ngram"])
def drafter(request, drafters):
    return drafters[request.param]


@pytest.fixture(params=[True, False], ids=["async", "plain"])
def loop(request):
    return {"async_scheduling": request.param}
