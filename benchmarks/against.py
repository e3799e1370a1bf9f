"""Runs a benchmark's reloom commands in turns with another checkout's.

    python -m benchmarks.against CHECKOUT BENCHMARK [ARGUMENT]...

The ratios go to the standard error. The benchmark's own tables are not shown.
"""

import compileall
import contextlib
import io
import runpy
import sys
from pathlib import Path

from benchmarks import chart, measure

_alone = measure.measure


def in_turns(sources: list[Path], command, output=None, repeats=None, cold=None) -> measure.Cost:
    if command[0] != measure.RELOOM and "reloom.cli" not in " ".join(map(str, command)):
        return _alone(command, output, 1, cold)
    rounds = [
        [_alone(["env", f"PYTHONPATH={source}", *command], output, 1, cold) for source in sources]
        for _ in range(measure.REPEATS)
    ]
    theirs, ours = (min(costs, key=lambda cost: cost.seconds) for costs in zip(*rounds, strict=True))
    words = [part.name if isinstance(part, Path) else str(part) for part in command[1:]]
    print(
        f"{ours.seconds / theirs.seconds:.2f}x  {ours.seconds:.2f} s for {theirs.seconds:.2f}, "
        f"{ours.megabytes:.0f} MB for {theirs.megabytes:.0f}: {' '.join(w for w in words if w.isprintable())}",
        file=sys.stderr,
        flush=True,
    )
    return ours


if __name__ == "__main__":
    checkout, name = Path(sys.argv.pop(1)).resolve(), sys.argv.pop(1)
    compileall.compile_dir(checkout / "src", quiet=1)
    both = [checkout / "src", Path(__file__).parents[1] / "src"]
    measure.measure = lambda *arguments, **keywords: in_turns(both, *arguments, **keywords)
    chart.draw = lambda *arguments: None
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
