import multiprocessing
import os

from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported, which torch.optim may do in any test.
# PUFFER_EXT_TEST_DEVICE=cuda runs the tests that are marked `any_device` on a real GPU instead.
os.environ["TRITON_INTERPRET"] = str(int(os.environ.get("PUFFER_EXT_TEST_DEVICE", "cpu") == "cpu"))

# Tests run side by side, and torch's idle threads would spin on each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"

os.environ["WANDB_MODE"] = "offline"

# Seeded and quick by default. PUFFER_EXT_FUZZ=N draws N fresh examples for each property instead.
_examples = os.environ.get("PUFFER_EXT_FUZZ")
settings.register_profile(
    "project",
    max_examples=int(_examples or 60),
    derandomize=not _examples,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("project")


def pytest_collection_finish():
    """Undo what importing TorchRL does to the whole process, and so to every other test."""
    from torch.distributions import Distribution

    multiprocessing.set_start_method(None, force=True)
    Distribution.set_default_validate_args(True)
