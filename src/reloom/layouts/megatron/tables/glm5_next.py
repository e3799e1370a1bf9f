"""GLM-5.3's blocks. As DeepSeek-V4's, each is a layer inside the module that connects it to the streams."""

from collections.abc import Callable, Sequence

from reloom.layouts.megatron.tables import mlp, sparse_attention
from reloom.layouts.megatron.tables.base import Cut, Naming, Table
from reloom.layouts.megatron.tables.deepseek_v4 import CONNECTION
from reloom.model.blocks.base import Block
from reloom.model.blocks.channel_delta import ChannelDelta
from reloom.model.blocks.pooled_attention import PooledAttention
from reloom.model.blocks.streams import StreamMlp
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within

_PARTS = ("query", "key", "value")
_POOLING = [Rule("ape", "positions.weight"), Rule("gate", "gate.weight")]


def _delta(naming: Naming) -> list[Rule]:
    own = [
        Rule("A_log", "log_decay.weight", cut=Cut.ROWS),
        Rule("dt_bias", "step.bias", cut=Cut.ROWS),
        Rule("beta_proj", "beta", cut=Cut.ROWS),
        Rule("out_norm", "output_norm"),
        Rule("out_proj", "output", cut=Cut.COLUMNS),
    ]
    for name, role in (("f", "alpha"), ("g", "gate")):
        own += [
            Rule(f"{name}_a_proj", f"{role}_down", cut=Cut.WHOLE),
            Rule(f"{name}_b_proj", f"{role}_up", cut=Cut.ROWS),
        ]
    for module, ending in (("in_proj", ""), ("conv1d", "_conv")):
        if naming.is_dist:
            own += [
                Rule(f"{module}.weight.{part}", f"{part}{ending}.weight", cut=Cut.ROWS) for part in _PARTS
            ]
        else:
            own.append(Rule(module, Pack(*(part + ending for part in _PARTS)), cut=Cut.ROWS_OF_EACH_PART))
    return [Rule("input_layernorm", "delta.norm"), *within("self_attention.", "delta.", own)]


def _pooled(naming: Naming) -> list[Rule]:
    pooling = within(
        "self_attention.core_attention.indexer.index_kpool_compress_", "attention.index_pool_", _POOLING
    )
    return [*sparse_attention.TABLE.rules(naming), *pooling]


def _connected(
    block: type[Block], inner: Callable[[Naming], Sequence[Rule]], *cut_by: tuple[str, str]
) -> Table:
    connection = within("hyper_connection.", f"{block.name}.streams.", CONNECTION)
    return Table(
        block=block,
        rules=lambda naming: [*within("inner_layer.", "", inner(naming)), *connection],
        cut_by=cut_by,
        needs_engine=True,
    )


TABLES = (
    _connected(ChannelDelta, _delta, ("delta_key_heads", "heads of delta attention")),
    _connected(PooledAttention, _pooled, *sparse_attention.TABLE.cut_by),
    _connected(StreamMlp, mlp.TABLE.rules),
)
