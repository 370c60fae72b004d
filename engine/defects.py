"""Historical mistakes, for `--defect`. Nothing here runs without that flag.

Both start alike. Nothing looks at the logits, so a request whose constraints mask every token
reaches the recovery kernel with NaN probabilities, and a padding lane wins: id V, the size of the
vocabulary. They differ in the way that the id then takes to an embedding.
"""

import importlib
from dataclasses import replace

from tokensan.engine.batch import Row
from tokensan.engine.errors import ConfigError
from tokensan.engine.parts import Parts
from tokensan.kernels.sampling.torch_kernels import PLACEHOLDER


def with_defect(parts: Parts, name: str, backend: str, vocab_size: int, tile: int) -> Parts:
    if vocab_size % tile == 0:
        raise ConfigError(
            f"--defect {name} needs padding lanes, and tiles of {tile} fit a vocabulary of "
            f"{vocab_size} exactly: try --recovery-tile {2 * (vocab_size & -vocab_size)}"
        )
    kernels = importlib.import_module(f"tokensan.kernels.sampling.defect_{backend}")
    parts = replace(
        parts,
        sample_recovered_tokens=kernels.sample_recovered_tokens,
        cut_broken_rows=lambda sampled, top_logits, batch: sampled,
    )
    if name == "recovered-tail":
        return replace(parts, backup_token=_whatever_the_table_holds)
    return replace(parts, count_async_output=_count_up_to_padding)


def _whatever_the_table_holds(row: Row) -> int:
    """vLLM 0.17.1. Right inside a prompt; after it, the table holds a placeholder there."""
    return row.sequence.token_ids[row.end]


def _count_up_to_padding(ids: list[int], vocab_size: int) -> int:
    """1Cat-vLLM. Only -1 ends a row, so V counts as a token."""
    return ids.index(PLACEHOLDER) if PLACEHOLDER in ids else len(ids)
