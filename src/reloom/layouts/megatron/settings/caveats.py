"""Where Megatron and transformers do not compute quite the same, or Megatron-LM does not build what its flags say."""

from reloom.families.request import Request
from reloom.families.tables.latent import NORM_EPS
from reloom.layouts.bert_config import GELUS
from reloom.layouts.megatron.providers import PROVIDER
from reloom.layouts.megatron.settings.plain_form import NEW_IN_0_21
from reloom.layouts.megatron.settings.training import CAPACITIES
from reloom.model.blocks.depth_scaled import DepthScaledAttention
from reloom.model.blocks.indexed_attention import IndexedAttention
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.blocks.layer_inputs import ClosingExperts, ClosingMlp
from reloom.model.blocks.pooled_attention import PooledAttention
from reloom.model.config import Config
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.structure import Structure

FRAMEWORK_GAP = Difference(
    "framework-gap",
    "Megatron computes the model otherwise than transformers, by more than bfloat16's rounding, or may have.",
    "Give the `--set` that the message names, if it names one. From Megatron to Megatron it does not arise.",
)
STOCK_BUILDER = Difference(
    "stock-builder",
    "The output is right, but the framework's usual way of building it fails or computes another model.",
    "Convert as the message says, or accept it and load the output as the message says.",
)

# Two epsilons this near move a norm by less than bfloat16's rounding, on inputs whose root mean square is 0.05 or more.
NEGLIGIBLE_EPS = 1e-5
_NEW_IN_0_19 = "null_tokenizer_eod_id"


def judge_gaps(structure: Structure, remarks: Remarks) -> None:
    """These hold in both directions."""

    def judge(text: str, is_negligible: bool) -> None:
        if is_negligible:
            remarks.note(f"{text} The two are within bfloat16's rounding.")
        else:
            remarks.differ(FRAMEWORK_GAP, text)

    eps = structure["norm_eps"]
    if structure.has(LatentAttention) and not structure.has(PooledAttention) and eps != NORM_EPS:
        judge(
            f"Megatron norms the attention's latents with the model's epsilon, {eps:g}, and transformers with "
            f"{NORM_EPS:g} whatever the config says.",
            abs(eps - NORM_EPS) <= NEGLIGIBLE_EPS,
        )
    obeys_eps = structure.has(ClosingMlp) or structure.has(DepthScaledAttention)
    if structure["output_norms"] and eps != 1e-5 and not obeys_eps:
        blocks = "attention" if structure.has(ClosingExperts) else "attention and MLP"
        judge(
            f"Megatron-Bridge norms the output of {blocks} with an epsilon of 1e-05 whatever the config says, and "
            f"transformers with the model's, {eps:g}.",
            abs(eps - 1e-5) <= NEGLIGIBLE_EPS,
        )
    image = structure["vision_links"]["mm_tokens_per_image"] if structure["vision"] == "siglip" else 0
    if image and 0 < max(structure.each("window")) < image:
        remarks.differ(
            FRAMEWORK_GAP,
            "An image is longer than the window, which Megatron-Bridge applies within it and transformers does not.",
        )
    reach = structure["index_blocks"] * structure["index_block_size"]
    if (
        structure.has(IndexedAttention)
        and any(structure.each("indexed"))
        and reach < structure["max_positions"]
    ):
        remarks.differ(
            FRAMEWORK_GAP,
            f"Megatron-Bridge attends to every token, and transformers to the {reach:,} that an index chooses. "
            "Sequences up to that length are computed alike.",
        )
    if structure.kind == "encoder" and structure["activation"] != "gelu":
        judge(
            f"Megatron's BERT has the exact GELU in its LM head, and {structure['activation']} in its layers. "
            "transformers has one hidden_act for both.",
            structure["activation"] in GELUS,
        )


def judge_run(structure: Structure, args: Config, request: Request, remarks: Remarks) -> None:
    """Judges a run that is read, as if it went to another framework. `judge_entry` takes that back."""
    judge_gaps(structure, remarks)
    if any(isinstance(args.get(name), int | float) and args[name] > 0 for name in CAPACITIES):
        remarks.differ(
            FRAMEWORK_GAP,
            "The run's experts had a capacity, and dropped tokens past it. Only Megatron has that.",
        )
    is_trained_by_megatron_lm = "seed" in args and PROVIDER not in args
    if is_trained_by_megatron_lm and not request.overrides.keys() & {"rope_scaling", "rope_parameters"}:
        flag, release, mark = _ignored_flag(structure)
        if flag and mark not in args:
            remarks.differ(
                FRAMEWORK_GAP,
                f"The run has {flag}, which the stock GPT builder of Megatron-LM before {release} ignores. "
                "Say what the run computed with --set rope_scaling=JSON, or --set rope_scaling=null for none.",
            )


def judge_entry(structure: Structure, remarks: Remarks) -> None:
    """Judges a model that goes into Megatron. One in which reading found a gap came from there, and crosses none."""
    if not remarks.withdraw(FRAMEWORK_GAP):
        judge_gaps(structure, remarks)


def _ignored_flag(structure: Structure) -> tuple[str, str, str]:
    """Gives a flag of the rope, the first release known to obey it, and an arg that came with that release."""
    scaling = structure["rope_scaling"] or {"rope_type": None}
    if scaling["rope_type"] == "llama3" and scaling["factor"] != 8:
        return f"--rope-scaling-factor {scaling['factor']:g} in place of 8", "0.21", NEW_IN_0_21
    if scaling["rope_type"] == "linear" and not structure["scaled_embedding"]:
        return f"--rotary-seq-len-interpolation-factor {scaling['factor']:g}", "0.19", _NEW_IN_0_19
    return "", "", ""


def lacks_query_rank(structure: Structure) -> bool:
    """The stock builder of Megatron-LM 0.21 then norms the query's input a second time. Bridge has a spec for it."""
    return structure.has(LatentAttention) and not structure["query_rank"]


def judge_flags(model: Model, structure: Structure, is_local: bool, remarks: Remarks) -> None:
    """Judges what Megatron-LM builds from the printed flags."""
    flag, release, _ = _ignored_flag(structure)
    if flag:
        remarks.note(
            f"Load it with Megatron-LM {release} or later, or with Megatron-Bridge, which obey {flag}."
        )
    found = []
    if structure.has(LatentAttention) and is_local:
        found.append(
            "No release of Megatron builds latent attention with --transformer-impl local as it is shipped. "
            "Leave out --impl local."
        )
    if lacks_query_rank(structure):
        found.append(
            "Where latent attention has no query rank, the stock builder of Megatron-LM 0.21 norms the query's input "
            "a second time. Convert it with --to megatron --for bridge, or load it with 0.16 or a spec of your own."
        )
    if found and model.source.layout.startswith("megatron"):
        remarks.note("Load it with the release and the layer spec that loaded the source.")
    else:
        remarks.differ(STOCK_BUILDER, *found)
