"""Attention beside Mamba-2. Its provider has the settings of the latter."""

from reloom.layouts.megatron.tables import attention, mamba2
from reloom.layouts.megatron.tables.base import Table
from reloom.model.blocks.attention_and_mamba import AttentionAndMamba
from reloom.model.packing import Rule
from reloom.model.schema import within

TABLE = Table(
    block=AttentionAndMamba,
    rules=lambda naming: [
        Rule("norm", "attention.norm"),
        *within("self_attention.", "attention.", attention.RULES),
        *within("mamba_mixer.", "attention.mamba.", mamba2.mixer_rules(naming)),
    ],
    settings=attention.TABLE.settings,
    cut_by=[*attention.TABLE.cut_by, *mamba2.TABLE.cut_by],
    needs_engine=True,
)
