"""All that differs between the releases of Stable-Baselines3 that this package serves."""

import stable_baselines3
from packaging.version import Version
from stable_baselines3.common import buffers

from puffer_ext.errors import UsageError


def sb3_version() -> tuple[int, int, int]:
    """Return the installed release as (major, minor, patch)."""
    version = Version(stable_baselines3.__version__)
    return version.major, version.minor, version.micro


HAS_N_STEPS = hasattr(buffers, "NStepReplayBuffer")
ROLLOUTS_ARE_FLOAT32 = sb3_version() < (2, 7, 1)  # whatever the observation space's dtype
DUMP_LOGS = "dump_logs" if sb3_version() >= (2, 6, 0) else "_dump_logs"


def require_n_steps(n_steps: int) -> None:
    if not HAS_N_STEPS:
        raise UsageError(
            f"n-step returns (n_steps={n_steps}) need NStepReplayBuffer, which came with "
            f"Stable-Baselines3 2.7, and {stable_baselines3.__version__} is installed. "
            "Upgrade it, or use a buffer of single steps."
        )


if HAS_N_STEPS:
    from stable_baselines3.common.buffers import NStepReplayBuffer as NStepReplayBuffer
else:

    class NStepReplayBuffer(buffers.ReplayBuffer):  # type: ignore[no-redef]
        """Lets our subclass be defined. Its constructor refuses to build one."""
