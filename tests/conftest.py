import glob
import os

from hypothesis import HealthCheck, settings

# Triton reads this when it is imported.
if not glob.glob("/dev/nvidia[0-9]*") and not os.path.exists("/dev/kfd"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
