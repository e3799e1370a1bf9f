"""What the tools that load a Megatron checkpoint disagree on."""

from dataclasses import dataclass

from reloom.layouts.megatron.formats.folders import RELEASE


@dataclass(frozen=True)
class Consumer:
    iteration: int | None = None  # None for `release`, which needs no optimizer or random state
    reads_rank_files: bool = False
    has_run_config: bool = False
    lists_expert_layers: bool = False  # as --moe-layer-freq, which gives each layer keys of its own
    hint: str = ""  # how to name the output; `{}` stands for the iteration's folder
    value_head: str = (
        ""  # how it is told to build a classifier, if it loads that head; `{}` stands for the labels
    )

    @property
    def folder(self) -> str:
        return RELEASE if self.iteration is None else f"iter_{self.iteration:07d}"

    @property
    def tracked(self) -> str:
        return RELEASE if self.iteration is None else str(self.iteration)


CONSUMERS = {
    "megatron-lm": Consumer(reads_rank_files=True),
    "bridge": Consumer(
        iteration=0,
        has_run_config=True,
        hint="load_megatron_model(DST/{})",
        value_head="the pre-wrap hook create_value_head_hook(output_size={})",
    ),
    # It takes the tracker for a number.
    "ms-swift": Consumer(
        iteration=1,
        hint="--mcore_model DST --finetune true",
        value_head="--task_type seq_cls --num_labels {}",
    ),
    "slime": Consumer(reads_rank_files=True, lists_expert_layers=True, hint="--ref-load DST"),
    "verl": Consumer(hint="dist_checkpointing_path=DST/{}"),
}
