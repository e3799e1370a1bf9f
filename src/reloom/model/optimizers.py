"""The optimizers whose state reloom carries. Each keeps averages in a weight's shape, which move as it does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Optimizer:
    name: str
    moments: tuple[str, ...]  # These are torch's names for what it keeps of each weight.
    settings: tuple[str, ...]  # Each group has these, beside its rate and its decay.
    counts_steps: bool = False

    def __repr__(self) -> str:
        return self.name


ADAMW = Optimizer("AdamW", ("exp_avg", "exp_avg_sq"), ("betas", "eps"), counts_steps=True)
LION = Optimizer("Lion", ("exp_avg",), ("betas",))
SGD = Optimizer("SGD", ("momentum_buffer",), ("momentum", "dampening", "nesterov"))
# These treat each value by itself, and their groups record their settings under the same names.
ELEMENTWISE = (ADAMW, LION, SGD)

# `coefficients` has a triple for each step of Newton-Schulz. The update is scaled by `factor`, and by the function
# of the matrix's shape that `scale` names.
MUON = Optimizer("Muon", ("momentum_buffer",), ("momentum", "nesterov", "coefficients", "scale", "factor"))
