"""Makes a model fit to be uploaded: nothing private reaches its config, or the files that travel with it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from reloom.errors import ReloomError
from reloom.model.model import Model
from reloom.model.privacy import paths_in, without_private
from reloom.model.remarks import Difference
from reloom.model.tokens import TOKENIZER_CONFIG, VOCABULARIES
from reloom.steps.tokens import with_json

LOCAL_PATH = Difference(
    "local-path",
    "The config names a path of this machine that the model's own code may read. An output keeps only its last part.",
    "Give the key a Hub id or a relative path with `--set`.",
)

# The Hub's cache, git-annex and DVC keep a file under a hash of its content.
_HASHED = re.compile(r"(?:\w+-s[0-9]+--)?[0-9a-f]{30,}(?:\.[\w.]+)?")
_OF_A_MODEL = ("config.json", TOKENIZER_CONFIG, "modules.json", "adapter_config.json")


def publishable(model: Model) -> Model:
    _require_harmless_links(model)
    config, model = (
        model.config,
        replace(model, config=without_private(model.config), remarks=model.remarks.copy()),
    )
    for key, path in paths_in(config) if "auto_map" in config else ():
        if not key.endswith("name_or_path") and os.path.exists(os.path.expanduser(path)):
            model.remarks.differ(
                LOCAL_PATH, f"The model's own code may read {key}, a path here. Give --set {key}=VALUE."
            )
    if structure := model.structure:
        extras = {name: value for name, value in structure.settings.items() if name.endswith("_extras")}
        if (public := without_private(extras)) != extras:
            model = replace(model, structure=structure.changed(**public))
    for name in [name for name in model.companions if name.endswith("config.json")]:
        if repr(public := without_private(content := model.tokens.content(name))) != repr(content):
            model = with_json(model, name, public)
    return model


def _require_harmless_links(model: Model) -> None:
    """A link may lead into a store of hashed files, or to a file of the same name that belongs to another model."""
    lasts = {name.rpartition("/")[2] for name in model.companions}
    for file in (file for file in model.source.files if file.is_local and file.name in lasts):
        for name in model.companions:
            if file.path.endswith(f"/{name}"):
                target, folder = Path(file.path).resolve(), Path(file.path.removesuffix(name)).resolve()
                is_same_name = target.as_posix().endswith(f"/{name}")
                other = Path(target.as_posix().removesuffix(name))
                is_a_models = (
                    other == folder
                    or name in VOCABULARIES
                    or any((other / mark).exists() for mark in _OF_A_MODEL)
                )
                if not (_HASHED.fullmatch(target.name) or (is_same_name and is_a_models)):
                    raise ReloomError(
                        f"{file} is a link to {target}, which is no model's {name} and may be private. "
                        "If it is to go into the output, put a copy in the link's place."
                    )
