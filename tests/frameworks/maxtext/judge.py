"""Starts MaxText in its own environment, and has it take steps of the course."""

from tests.frameworks.engines.judge import Engine
from tests.frameworks.resuming import course

# The code of these tiny models runs for less time than optimising it would take.
_XLA = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
_VARIABLES = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": _XLA}
# These are the course's optimizer and schedule. The log is where reloom finds them again.
COURSE = f"""learning_rate=0.01 adam_b1=0.85 adam_b2=0.97 adam_eps=1e-6 adam_weight_decay=0.1 adamw_mask=["scale"]
    lr_schedule_type=wsd wsd_decay_steps_fraction=1 warmup_steps_fraction=0 learning_rate_final_fraction=0
    learning_rate_schedule_steps={course.STEPS + 1} enable_tensorboard=true checkpoint_period=2"""


def take(maxtext, flags, run, steps):
    batches = [course.batch(step).tolist() for step in steps]
    return maxtext.call("steps", flags=flags, run=run, batches=batches, stop=steps.stop)


def started():
    """It runs with no network but loopback."""
    return Engine("maxtext", "maxtext", _VARIABLES)
