"""Coverage-guided fuzzing, with atheris. Arguments after the target go to libFuzzer.

python -m tests.damage.fuzz torch-zip -max_total_time=60
python -m tests.damage.fuzz torch-zip crash-HASH  # repeats a finding
"""

import shutil
import sys
from pathlib import Path

import atheris
import torch.distributed.checkpoint  # noqa: F401  (before instrumenting, which would slow its import)

with atheris.instrument_imports(include=["reloom", "zipfile", "yaml"]):
    import yaml  # noqa: F401

    import reloom.containers.plain_yaml
    import reloom.conversion.convert  # noqa: F401
    from tests.damage import specimens
from tests.damage.bounds import survives


def main(target, *options):
    names = [*specimens.CONTAINERS, *specimens.LAYOUTS]
    groups = {"containers": list(specimens.CONTAINERS), "layouts": list(specimens.LAYOUTS)}
    chosen = groups.get(target, target.split(","))
    if not set(chosen) <= set(names):
        sys.exit(f"The targets are: {', '.join([*groups, *names])}. Commas join several.")
    root = Path("build/fuzz", target)  # the corpus is kept, so that the next run goes on from it
    surfaces = []
    for name in chosen:
        shutil.rmtree(root / name, ignore_errors=True)
        (root / name).mkdir(parents=True)
        specimen = (specimens.layout if name in specimens.LAYOUTS else specimens.container)(name, root / name)
        surfaces += [(specimen, surface) for surface in specimen.surfaces]

    def run(data):
        """One byte chooses the surface, and one says whether the rest is its content or edits of its values."""
        if len(data) < 2:
            return
        specimen, surface = surfaces[data[0] % len(surfaces)]
        content = data[2:]
        if data[1] % 2 or specimen.folder.name == "checkpoint":
            edits = (content[start : start + 3] for start in range(0, min(len(content), 18), 3))
            content = surface.with_values((int.from_bytes(edit[1:]), edit[0]) for edit in edits)
        with surface.holding(content):
            survives(specimen.read)

    (corpus := root / "corpus").mkdir(exist_ok=True)
    for number, (specimen, surface) in enumerate(surfaces):
        (corpus / f"{number}-edits").write_bytes(bytes([number, 1, 0, 0, 0]))
        if specimen.folder.name != "checkpoint":
            (corpus / f"{number}-whole").write_bytes(bytes([number, 0]) + surface.content)
    is_repeat = any(not option.startswith("-") for option in options)
    atheris.Setup([sys.argv[0], *options, *([] if is_repeat else [str(corpus)])], run)
    atheris.Fuzz()


main(*sys.argv[1:] or [""])
