"""What the other tests here rely on. These run first, and need no GPU."""

import torch

from tests.support.wrapped import TOKENSAN, finish, python, stored, wrapped


def test_the_self_test_passes_and_skips_nothing_on_a_gpu(tmp_path):
    result = finish([*TOKENSAN, "doctor", "--self-test"], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("not run" in result.stdout) != torch.cuda.is_available()


def test_a_child_process_is_guarded_and_can_import_the_benchmarks_engine(tmp_path):
    program = "import torch, tokensan.engine.core; torch.nn.Embedding(2, 1)(torch.tensor([2]))"
    assert (
        "id 2 is outside the embedding table" in finish(wrapped(python(program)), tmp_path).stderr
    )
    assert stored(tmp_path, "embed_input_ids_out_of_range")[0]["value"] == 2
