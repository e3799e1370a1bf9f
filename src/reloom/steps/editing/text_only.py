"""`--text-only`: a vision model's language model, in a family that stands by itself."""

from dataclasses import replace

from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.model.blocks.opaque import Opaque
from reloom.model.family import TEXT_CONFIG
from reloom.model.model import Model
from reloom.model.structure import Structure
from reloom.model.tokens import TEMPLATE, TOKENIZER_CONFIG, mapping
from reloom.steps.editing.base import in_family, rebuilt, record_dropped, structure_for
from reloom.steps.tokens import with_file, with_json

_OF_PROCESSORS = ("processor_config.json", "chat_template.json")
_OF_THE_WHOLE = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


def text_only(model: Model) -> Model:
    old = structure_for(model, "--text-only")
    if not (model.family and model.family.text):
        model.remarks.note("The model has no vision tower, so --text-only changes nothing.")
        return model
    # Text has one position for time, height and width, so its rotation needs no sections.
    of_the_tower = {"text_extras", "vision_extras", "audio_extras", *Opaque.of(old.settings).settings} - {
        "hidden_size"
    }
    structure = Structure.of(
        {name: value for name, value in old.settings.items() if name not in of_the_tower}
    )
    own, stem = model.family.text, model.family.model_type[:4]
    able = [each for each in FAMILIES.values() if not each.text and not each.losses(structure)]
    able.sort(key=lambda each: (each is not own, not each.model_type.startswith(stem)))
    if not able:
        raise ReloomError(f"reloom has no table for the language model of {model.family.model_type} alone.")
    whole = model.hf_config()
    config = {key: value for key, value in mapping(whole[TEXT_CONFIG]).items() if key not in own.keys}
    config = {key: value for key, value in config.items() if not key.startswith("mrope_")}
    config |= {key: whole[key] for key in _OF_THE_WHOLE if whole.get(key) is not None}
    record_dropped(model, structure.slots, "--text-only")
    model.remarks.change(f"only the language model kept, as {able[0].model_type}")
    return _without_processors(in_family(rebuilt(model, structure), able[0], config))


def _without_processors(model: Model) -> Model:
    tokens = model.tokens
    templates = (tokens.content(name).get("chat_template") for name in _OF_PROCESSORS)
    if not tokens.chat_template and (template := next((t for t in templates if isinstance(t, str)), None)):
        model = with_file(model, TEMPLATE, template.encode(errors="replace"))
    if "processor_class" in (config := tokens.content(TOKENIZER_CONFIG)):
        model = with_json(
            model, TOKENIZER_CONFIG, {k: v for k, v in config.items() if k != "processor_class"}
        )
    return replace(
        model, companions={n: f for n, f in model.companions.items() if not n.endswith(_OF_PROCESSORS)}
    )
