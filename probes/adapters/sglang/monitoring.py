"""The probes that tell of SGLang's setup and progress. They guard nothing."""

from tokensan.probes import Adapter
from tokensan.probes.adapters.sglang import facts, progress

ADAPTER = Adapter("SGLang's monitoring", [facts.PROBE, progress.PROBE])
