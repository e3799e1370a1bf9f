"""Accounts for files as the ledger does for tensors: each travels with the weights, or is left for a reason."""

import re
from collections.abc import Iterator
from itertools import product

from reloom.model.model import Model
from reloom.model.source import LIVE
from reloom.model.tokens import GENERATION_CONFIG, MORE_TEMPLATES, TOKENIZER_FILES, listed, mapping, parsed
from reloom.opening.stored_report import REPORT_FILE
from reloom.publish.base import PARTIAL
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import whole_file

# A file travels by its exact name, or because another that travels names it. An output is often uploaded.
MODULES = "modules.json"  # sentence-transformers' list of the steps that follow the encoder
_OF_PROCESSORS = """chat_template.json processor_config.json preprocessor_config.json video_preprocessor_config.json
    audio_tokenizer_config.json config_sentence_transformers.json"""
_ENCODERS = "bert roberta distilbert camembert albert xlm-roberta xlnet"
KNOWN = frozenset(
    [
        *TOKENIZER_FILES,
        GENERATION_CONFIG,
        MODULES,
        *_OF_PROCESSORS.split(),
        *(f"sentence_{name}_config.json" for name in _ENCODERS.split()),
    ]
)
LEGAL = frozenset(
    case(stem + part) + ending
    for stem, part, ending, case in product(
        ("license", "licence", "notice", "copying", "use_policy"),
        ("", "-model", "_model", "-code", "_code", "-apache", "-mit"),
        ("", ".txt", ".md", ".rst", ".pdf"),
        (str.upper, str.lower, str.capitalize),
    )
)
IN_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")
_ALSO_IN_A_MODULE = [
    f"{name}_config.json" for name in ("router", "cnn", "lstm", "wordembedding", "whitespacetokenizer")
]
# A processor keeps each further tokenizer in a folder.
_SECOND_TOKENIZERS = [
    f"{name}_tokenizer" for name in ("qformer", "char", "bpe", "wp", "protein", "decoder", "title")
]

_MODULE_DEPTH = 3
_MOST_LISTED = 200
_OWN_CLASS = re.compile(r"(\w+)\.\w+")
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]+\.(\w+)[ \t]+import|from[ \t]+\.[ \t]+import[ \t]+(\w+))", re.MULTILINE
)
# It finds the entries of `vocab_files_names`.
_VOCABULARY = re.compile(rb"""\w_file["']\s{0,9}:\s{0,9}["'](\w[\w.-]*\.\w+)["']""")
_REASONS = {
    "describes the source, not this output": r"(?i)readme.*|.*\.(md|png|jpg|gif|pdf)",
    "training state": r"(scheduler|scaler|rng_state|train\w*_(state|args)|latest).*|.*(optim|_states).*",
    "another save": r"(iter_|checkpoint-|global_step|epoch|model_)[0-9].*/|release/",
    "weights that were not read": r".*\.(safetensors|bin|pth?|h5|msgpack|onnx|ot|gguf|pdparams|distcp)(\.index\.json)?",
    "hidden": r"\..*",
    "not known to be part of the model": r"(?s).*",
}


def companions_in(folder: Location) -> dict[str, Tensor]:
    present = set(folder.names())
    names = sorted(present & (KNOWN | LEGAL))
    names += sorted(present & named_in(folder) - {*names})
    if (templates := MORE_TEMPLATES.rstrip("/")) in present:
        names += [MORE_TEMPLATES + name for name in (folder / templates).matching(["*.jinja"])]
    for module in present.intersection([*module_folders(folder), *_SECOND_TOKENIZERS]):
        inside = (folder / module).matching(["*/" * depth + "*" for depth in range(_MODULE_DEPTH)])
        names += [f"{module}/{name}" for name in inside if is_in_a_module(name)]
    return {name: whole_file(folder / name) for name in sorted(names) if (folder / name).is_file()}


def is_in_a_module(name: str) -> bool:
    return (last := name.rpartition("/")[2]) in KNOWN or last in (*IN_A_MODULE, *_ALSO_IN_A_MODULE)


def module_folders(folder: Location) -> list[str]:
    """Gives those that sentence-transformers keeps its pooling and dense layers in."""
    if not (folder / MODULES).is_file():
        return []
    modules = parsed(whole_file(folder / MODULES))
    paths = (
        [module.get("path") for module in modules if isinstance(module, dict)]
        if type(modules) is list
        else []
    )
    return [path for path in paths if isinstance(path, str) and re.fullmatch(r"\w[\w .-]*", path)]


def named_in(folder: Location) -> set[str]:
    """Gives the model's own code, what that imports, and its tokenizer's vocabulary, whether or not they exist.

    The code is copied as bytes and never run.
    """
    classes: list[object] = []
    found: set[str] = set()
    for name in folder.names():
        if name in ("config.json", REPORT_FILE) or (
            name in KNOWN and name.endswith(("config.json", MODULES))
        ):
            content = (folder / name).is_file() and parsed(whole_file(folder / name))
            config = mapping(mapping(content).get("config") if name == REPORT_FILE else content)
            stated = [*mapping(own := config.get("auto_map")).values(), *listed(own)]
            stated += [mapping(each).get("impl") for each in mapping(config.get("custom_pipelines")).values()]
            stated += [mapping(module).get("type") for module in listed(content)] if name == MODULES else []
            classes += [each for one in stated for each in listed(one)]
            versions = map(str, listed(config.get("fast_tokenizer_files")))
            found |= {file for file in versions if re.fullmatch(r"tokenizer\.[0-9.]+json", file)}
    # One that names a repository before `--` may lie here as well, as after `save_pretrained`.
    waiting = {
        f"{own[1]}.py" for each in classes if (own := _OWN_CLASS.fullmatch(str(each).rpartition("--")[2]))
    }
    while waiting:
        found.add(name := waiting.pop())
        code = (folder / name).read_all() if (folder / name).is_file() else b""
        waiting |= {b"".join(names).decode() + ".py" for names in _IMPORT.findall(code)} - found
        found |= (
            {file.decode() for file in _VOCABULARY.findall(code)}
            if b"vocab_files_names" in code.lower()
            else set()
        )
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
