"""A PEFT folder: adapter_config.json and the adapter's tensors, which are read together with a base model."""

from reloom.families import FAMILIES
from reloom.families.name_checks import AdapterFound
from reloom.families.request import Settings
from reloom.layouts.base import Layout
from reloom.layouts.peft.reading import ADAPTER_CONFIG, ADAPTER_FILES, recognise
from reloom.layouts.peft.writing import write
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location


def refuse_alone(path: Location, settings: Settings, ledger: Ledger) -> Model:
    raise AdapterFound(
        f"{path} is a PEFT adapter, so it cannot be the base of another. Merge it first, or name the weights "
        "file of a model that lies beside it."
    )


PEFT = Layout(
    name="peft",
    summary="a LoRA or DoRA adapter, merged into its --base or written unmerged",
    families=[*FAMILIES, "*"],
    recognise=recognise,
    read=refuse_alone,
    write=write,
    adapter="alone",
    marks=[ADAPTER_CONFIG],
    files=[ADAPTER_CONFIG, *ADAPTER_FILES],
)
