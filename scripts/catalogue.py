#!/usr/bin/env python3
"""Writes the catalogue: for each class of the installed transformers, its tensors as formulas of its config.

With --check, it fails if the catalogue was made from another release of transformers, or by another version of this
script. `python -m tests.sweep` holds the catalogue to the models that transformers really builds.
"""

import hashlib
import json
import sys
import zipfile
from collections import defaultdict
from importlib import import_module, metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
CATALOGUE = HERE.parent / "src/reloom/families/catalogue/transformers.zip"
SCRIPTS = [HERE / "catalogue.py", *sorted((HERE / "tracing").glob("*.py"))]
MADE_FROM = {
    "transformers": metadata.version("transformers"),
    "script": hashlib.sha256(b"".join(file.read_bytes() for file in SCRIPTS)).hexdigest(),
}
READ_BY_RELOOM = {"id2label", "tie_word_embeddings", "num_hidden_layers", "per_layer_config", "text_config"}


def model_classes():
    import transformers

    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        try:
            module = import_module(f"transformers.models.{file.parent.name}.{file.stem}")
        except ImportError as error:
            print(f"{file.stem} is left out: {error}")
            continue
        for kind in (getattr(module, name, None) for name in getattr(module, "__all__", ())):
            is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
            if is_model and kind.config_class and not kind.__name__.endswith("PreTrainedModel"):
                yield kind


def words_in(value):
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from words_in(inner)
    elif isinstance(value, str):
        yield value


def without_idle_keys(config, read):
    """Most keys, such as the rates of dropout, decide no tensor."""
    read = read | {name for alias, name in config["aliases"].items() if alias in read}
    while more := set(words_in([config["derived"].get(name) for name in read])) - read:
        read |= more | {config["aliases"].get(name) for name in more}
    return config | {
        part: {k: v for k, v in config[part].items() if k in read} for part in ("defaults", "derived")
    }


def members():
    from tracing import entries, library
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    kinds = {library.key_of(kind): kind for kind in model_classes()}
    classes = {key: entries.class_entry(kind) for key, kind in kinds.items()}
    keys = {kind.__name__: key for key, kind in kinds.items()}
    mappings = [value for name, value in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    types = {}
    for name in sorted(CONFIG_MAPPING.keys()):
        config = library.config_key(CONFIG_MAPPING[name])
        own = [key for key, entry in classes.items() if entry["config"] == config]
        borrowed = [keys[each] for each in words_in([list_of(m.get(name)) for m in mappings]) if each in keys]
        types[name] = {"config": config, "classes": list(dict.fromkeys([*own, *sorted(borrowed)]))}
    configs = {}
    while waiting := sorted(library.config_classes.keys() - configs.keys()):
        configs |= {key: entries.config_entry(library.config_classes[key]) for key in waiting}
    read = READ_BY_RELOOM | set(words_in(classes))
    read |= {word for each in configs.values() for word in words_in(each["derived"])}
    packages = defaultdict(dict)
    for key, entry in classes.items():
        packages[key.partition(".")[0]][key] = entry
    for key, entry in configs.items():
        names = (name for name, each in types.items() if each["config"] == key)
        chosen = {
            auto: keys.get(next(iter(list_of(kind._model_mapping._model_mapping.get(name))), None))
            for name in names
            for auto, kind in library.auto_classes.items()
            if name in kind._model_mapping._model_mapping
        }
        packages[key.partition(".")[0]][key] = without_idle_keys(entry, read) | {"auto": chosen}
    if "--verbose" in sys.argv:
        print(*(f"{times:5} {what}" for what, times in library.given_up.most_common()), sep="\n")
    print(f"{len(types)} model types, {len(classes)} classes")
    index = {"made from": MADE_FROM, "types": types, "renamings": entries.renamings("legacy")}
    return {"index": index | {"activations": entries.activations()}, **packages}


def list_of(names):
    return [names] if isinstance(names, str) else list(names or ())


if "--check" in sys.argv:
    with zipfile.ZipFile(CATALOGUE) as archive:
        if json.loads(archive.read("index.json"))["made from"] != MADE_FROM:
            sys.exit("The catalogue is out of date. Run scripts/catalogue.py.")
else:
    contents = members()
    with zipfile.ZipFile(CATALOGUE, "w") as archive:
        for name, content in sorted(contents.items()):
            text = json.dumps(content, separators=(",", ":"), sort_keys=True)
            archive.writestr(zipfile.ZipInfo(f"{name}.json"), text, zipfile.ZIP_DEFLATED, 9)
