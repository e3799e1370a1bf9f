"""LiBai on OneFlow: the T5 and mT5 of its projects/T5 and projects/MT5."""

from reloom.layouts.base import Layout
from reloom.layouts.libai.config import read_given_config
from reloom.layouts.libai.folders import FILES, recognise, saves
from reloom.layouts.libai.reading import read
from reloom.layouts.libai.writing import write

LIBAI = Layout(
    name="libai",
    summary="LiBai on OneFlow",
    families=["t5", "mt5"],
    recognise=recognise,
    read=read,
    write=write,
    read_config=read_given_config,
    marks=FILES,
    files=FILES,
    saves=saves,
)
