import torch


class Module(torch.nn.Module):
    """Each of Transformer Engine's modules stores its FP8 scales as extra state, which is empty without FP8."""

    fp8 = fp8_calibration = False

    def __init__(self):
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def init_fp8_metadata(self, num_gemms=1):
        pass

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        if not (state is None or isinstance(state, torch.Tensor)):
            raise RuntimeError("Unsupported checkpoint format.")
