"""How much memory this process may still take."""

import os
from contextlib import suppress
from pathlib import Path

# Each control-group version's folder, and its files for the limit, the use, and the use that can be reclaimed.
_CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def available_bytes(root: Path = Path("/")) -> int:
    """Gives the least of what the machine has free and what any container or batch job around us allows."""
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, KeyError):  # only Linux says more
        amounts.append(_figures(root / "proc/meminfo")["MemAvailable:"] * 1024)
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _CONTROL_GROUPS:
                top, *files = _CONTROL_GROUPS[controller]
                for folder in (Path(group), *Path(group).parents):
                    with suppress(OSError, KeyError, ValueError):  # not visible here, or `max`
                        amounts.append(_room(root / top / folder.relative_to("/"), *files))
    return min(amounts)


def _room(folder: Path, limit: str, used: str, reclaimable: str) -> int:
    free = int((folder / limit).read_text()) - int((folder / used).read_text())
    return free + _figures(folder / "memory.stat")[reclaimable]


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
