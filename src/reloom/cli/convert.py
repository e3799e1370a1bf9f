"""`reloom convert`."""

from reloom.cli.writing import Dst, Src, Writing, writing_command


@writing_command
def convert(writing: Writing, src: Src, dst: Dst) -> None:
    """Convert a checkpoint to another layout, sharding or dtype."""
    writing.convert(src, dst)
