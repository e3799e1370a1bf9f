"""MaxText: Orbax saves, with layers scanned into one array and scales folded into the weights."""

from reloom.layouts.base import Layout
from reloom.layouts.maxtext import folders, reading, run_flags, writing
from reloom.layouts.maxtext.settings import MODEL_TYPES
from reloom.layouts.options import switch

MAXTEXT = Layout(
    name="maxtext",
    summary="MaxText's Orbax save",
    families=MODEL_TYPES,
    recognise=folders.recognise,
    read=reading.read,
    write=writing.write,
    read_config=run_flags.read_config,
    options=[switch("unscanned", "Give each layer its own arrays, for a run with scan_layers=false.")],
    resumes_from="weights",
    lacks_rates=True,
    marks=["config.json"],
    files=["config.json"],
    saves=folders.saves,
    load_argument=folders.load_argument,
)
