"""The state of each framework's dynamic loss scaler, which a run in float16 has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reloom.containers.inert import Global, Object
from reloom.layouts.optimizers.records import number
from reloom.model.training import LossScale
from reloom.tensor.stored import from_array, is_count

_LATE = 2  # DeepSpeed doubles its scale in the step after a full window.


def read(record: Any, where: object) -> LossScale | None:
    """It takes the state dict of torch's scaler or of Megatron's, or DeepSpeed's scaler itself."""
    if isinstance(record, Object):
        return _of_deepspeed(record.fields, where)
    if not isinstance(record, dict) or "scale" not in record:
        return None
    good, window = record.get("_growth_tracker", record.get("growth_tracker")), record.get("growth_interval")
    return LossScale(
        scale=number(record["scale"], "loss scale", where),
        good_steps=good if is_count(good) else 0,
        window=window if is_count(window) else None,
    )


def _of_deepspeed(fields: Mapping[str, Any], where: object) -> LossScale | None:
    now, last, window = (fields.get(name) for name in ("cur_iter", "last_overflow_iter", "scale_window"))
    if not is_count(now) or type(last) is not int or not is_count(window) or not window:
        return None
    scale = number(fields.get("cur_scale"), "loss scale", where)
    return LossScale(scale=scale, good_steps=max(0, now - last - _LATE) % window, window=window)


def for_torch(state: LossScale) -> dict[str, Any]:
    window = state.window or 2000
    return {
        "scale": state.scale,
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": window,
        "_growth_tracker": state.good_steps % window,
    }


def for_megatron(state: LossScale) -> dict[str, Any]:
    """Its window is the flag `--loss-scale-window`."""
    scale = from_array(np.array([state.scale], np.float32))
    return {"scale": scale, "growth_tracker": state.good_steps, "hysteresis_tracker": 2}


def for_deepspeed(state: LossScale, iteration: int) -> Object:
    """Its loader takes the scaler itself from the file. What other frameworks do not record has its defaults."""
    fields = {
        "cur_scale": state.scale,
        "cur_iter": iteration,
        "last_overflow_iter": iteration - state.good_steps - _LATE,
        "scale_window": state.window or 1000,
        "scale_factor": 2.0,
        "min_scale": 1.0,
        "delayed_shift": 2,
        "cur_hysteresis": 2,
        "consecutive_hysteresis": False,
        "raise_error_at_min_scale": True,
        "dynamic": True,
        "dtype": Global("torch", "float16"),
    }
    return Object(
        Global("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler"), state=fields, is_instance=True
    )
