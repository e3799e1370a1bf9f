"""LiBai on OneFlow: the T5 and mT5 of its projects/T5 and projects/MT5."""

from reloom.layouts.base import Layout
from reloom.layouts.libai.folders import FILES, recognise, saves
from reloom.model.deferred import OnFirstUse

LIBAI = Layout(
    name="libai",
    summary="LiBai on OneFlow",
    families=["t5", "mt5"],
    recognise=recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    read_config=OnFirstUse(f"{__name__}.config:read_given_config"),
    marks=FILES,
    files=FILES,
    saves=saves,
)
