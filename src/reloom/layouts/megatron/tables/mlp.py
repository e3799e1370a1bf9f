"""The dense feed-forward block."""

from reloom.layouts.megatron.tables.base import Cut, Table, norm
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Derived
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within

PROJECTIONS = [
    Rule("linear_fc1", Pack("gate", "up"), cut=Cut.ROWS_OF_EACH_PART),
    Rule("linear_fc2", "down", cut=Cut.COLUMNS),
]

TABLE = Table(
    block=Mlp,
    rules=lambda naming: [
        norm("pre_mlp_layernorm", "mlp.linear_fc1", "mlp.norm", naming.fuses_norms),
        *within("mlp.", "mlp.", PROJECTIONS),
        Rule("mlp.linear_fc2.post_layernorm", "mlp.output_norm"),
    ],
    layers=Derived((), lambda args, fields: {"feed": Mlp}),
)
