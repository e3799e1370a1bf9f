"""FP8 is always off."""

import contextlib
import types


class FP8GlobalStateManager:
    quantization_state = types.SimpleNamespace(autocast_depth=0)

    @staticmethod
    def is_fp8_enabled():
        return False

    @staticmethod
    def reset():
        pass


def fp8_autocast(enabled=True, **options):
    assert not enabled, "FP8 needs a GPU"
    return contextlib.nullcontext()


fp8_model_init = fp8_autocast
