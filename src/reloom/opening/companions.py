"""Accounts for files as the ledger does for tensors: each travels with the weights, or is left for a reason."""

import re
from collections.abc import Iterator

from reloom.model.model import Model
from reloom.model.source import LIVE
from reloom.model.tokens import VOCABULARIES, parsed
from reloom.publish.base import PARTIAL
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import whole_file

LEGAL = ("LICEN[CS]E*", "Licen[cs]e*", "licen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*")
MODULES = "modules.json"  # sentence-transformers' list of the steps that follow the encoder
# Python files are copied as bytes and never run: a config's `auto_map` refers to them.
PATTERNS = (
    *VOCABULARIES,
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "bpe.codes",
    "normalizer.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "generation_config.json",
    "*processor_config.json",
    MODULES,
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "*processing_*.py",
    *LEGAL,
)

_MODULE_DEPTH = 3
_MOST_LISTED = 200
_NAMED_CODE = re.compile(
    rb'"(\w+)\.\w+"|^\s*from\s+\.(\w+)\s+import|^\s*from\s+\.\s+import\s+(\w+)', re.MULTILINE
)
_REASONS = {
    "describes the source, not this output": r"(?i)readme.*|.*\.(md|png|jpg|gif|pdf)",
    "training state": r"(scheduler|scaler|rng_state|train\w*_(state|args)|latest).*|.*(optim|_states).*",
    "another save": r"(iter_|checkpoint-|global_step|epoch|model_)[0-9].*/|release/",
    "weights that were not read": r".*\.(safetensors|bin|pth?|h5|msgpack|onnx|ot|gguf|pdparams|distcp)(\.index\.json)?",
    "hidden": r"\..*",
    "not known to be part of the model": r"(?s).*",
}


def companions_in(folder: Location) -> dict[str, Tensor]:
    names = folder.matching(PATTERNS)
    for module in module_folders(folder):
        inside = (folder / module).matching(["*/" * depth + "*" for depth in range(_MODULE_DEPTH)])
        names += [f"{module}/{name}" for name in inside]
    if others := set(folder.matching(["*.py"])) - set(names):
        names += sorted(others & code_named_in(folder))
    return {name: whole_file(folder / name) for name in names}


def module_folders(folder: Location) -> list[str]:
    """Those that sentence-transformers keeps its pooling and dense layers in."""
    if MODULES not in folder.names() or not (folder / MODULES).is_file():
        return []
    modules = parsed(whole_file(folder / MODULES))
    paths = (
        [module.get("path") for module in modules if isinstance(module, dict)]
        if type(modules) is list
        else []
    )
    return [path for path in paths if isinstance(path, str) and re.fullmatch(r"\w[\w .-]*", path)]


def code_named_in(folder: Location) -> set[str]:
    """Gives the Python files that a config names, or that the travelling ones import, whether or not they exist."""
    found: set[str] = set()
    waiting = [
        name
        for name in folder.matching(["config.json", *PATTERNS])
        if name.endswith((".py", "config.json", MODULES))
    ]
    while waiting:
        for match in _NAMED_CODE.finditer((folder / waiting.pop()).read_all()):
            if (name := match[match.lastindex or 0].decode() + ".py") not in found:
                found.add(name)
                waiting += [name] if (folder / name).is_file() else []
    return found


def left_behind(model: Model) -> dict[str, str]:
    """Gives each file or folder of the checkpoint that is neither read nor carried, with the reason."""
    if model.source.layout == LIVE:
        return {}
    root, used, carried = model.source.root, model.source.files, model.companions
    read = {file.path.removeprefix(root.path.rstrip("/") + "/") for file in used} | carried.keys()
    entered = {name.rsplit("/", depth)[0] for name in read for depth in range(1, name.count("/") + 1)}

    def unread(folder: Location, prefix: str) -> Iterator[str]:
        for name in folder.names():
            if prefix + name in entered and not prefix:
                yield from unread(folder / name, f"{name}/")
            elif prefix + name not in read and prefix + name not in entered and not name.endswith(PARTIAL):
                yield prefix + name + "/" * Location(f"{folder.path}/{name}", folder.files).is_dir()

    names = list(unread(root, ""))
    reasons = {name: _reason(name) for name in names[:_MOST_LISTED]}
    if rest := len(names) - len(reasons):
        reasons[f"{rest:,} more"] = "too many to list"
    return reasons


def _reason(name: str) -> str:
    last = re.sub(r"^[^/]*/(?=.)", "", name)
    if last == "metadata.json":
        return "describes the source, not this output"
    return next(reason for reason, pattern in _REASONS.items() if re.fullmatch(pattern, last))
