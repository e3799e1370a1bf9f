"""`reloom merge`, `reloom edit` and `reloom extract`, which make a new model."""

from typing import Annotated

from typer import Argument, Option

from reloom.cli.writing import Dst, Src, Writing, writing_command


@writing_command
def merge(
    writing: Writing,
    sources: Annotated[list[str], Argument(metavar="SRC...", help="Checkpoints or adapters; or one run.")],
    dst: Dst,
    method: Annotated[
        str,
        Option(metavar="NAME", help="mean, ema or slerp; or against --base task-arithmetic, ties or dare."),
    ] = "mean",
    weights: Annotated[str | None, Option(metavar="1,2,5", help="One for each source [all 1].")] = None,
    last: Annotated[int | None, Option(metavar="N", help="SRC is a run: merge its last N saves.")] = None,
    iterations: Annotated[
        str | None, Option(metavar="all|N,M", help="SRC is a run: merge these saves.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="With --last, renew DST whenever the run saves.")] = False,
    base: Annotated[
        str | None, Option(metavar="PATH|HUB_ID", help="The model that the sources were trained from.")
    ] = None,
    decay: Annotated[float | None, Option(metavar="X", help="For ema: the share that stays [0.8].")] = None,
    density: Annotated[
        float | None, Option(metavar="X", help="For ties and dare: the share of changes kept [0.5].")
    ] = None,
    scale: Annotated[float | None, Option(metavar="X", help="Multiply the change from --base [1].")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For dare: another random choice [0].")] = None,
) -> None:
    """Average checkpoints or a run's last saves, or merge fine-tunes of one base."""
    from reloom.conversion.merging import Merging

    options = {"decay": decay, "density": density, "scale": scale, "seed": seed}
    merging = Merging(sources, method, weights, options, last, iterations, watch)
    writing.report_on(lambda conversion: merging.run(conversion, dst), dst)


@writing_command
def edit(
    writing: Writing,
    src: Src,
    dst: Dst,
    layers: Annotated[
        str | None, Option(metavar="0,2,5-9", help="The layers of the result, in order. One may repeat.")
    ] = None,
    vocab_size: Annotated[int | None, Option(metavar="N", help="Rows of the embedding and the head.")] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="PATH|HUB_ID", help="A new tokenizer. Each row follows its token.")
    ] = None,
    untie: Annotated[bool, Option("--untie", help="Give the head its own copy of the embedding.")] = False,
    text_only: Annotated[bool, Option("--text-only", help="Keep a vision model's language model.")] = False,
    experts: Annotated[int | None, Option(metavar="N", help="Copy each MLP to N experts.")] = None,
    experts_per_token: Annotated[
        int | None, Option(metavar="K", help="How many of them a token takes.")
    ] = None,
) -> None:
    """Change a model's layers, vocabulary, head or experts."""
    from reloom.conversion.convert import Conversion
    from reloom.conversion.editing import Editing

    editing = Editing.of(layers, vocab_size, tokenizer, untie, text_only, experts, experts_per_token)
    writing.convert(src, dst, Conversion.of(**writing.keywords, change=editing.applied))


@writing_command
def extract(
    writing: Writing,
    src: Src,
    dst: Dst,
    base: Annotated[str, Option(metavar="PATH|HUB_ID", help="The model that SRC was trained from.")],
    rank: Annotated[int, Option(metavar="N", help="The adapter's rank.")],
    linear_only: Annotated[
        bool, Option("--linear-only", help="Leave out changed norms, biases and embeddings.")
    ] = False,
    to: Annotated[str, Option(metavar="LAYOUT", help="A layout for adapters.")] = "peft",
) -> None:
    """Write the LoRA that is nearest to a full fine-tune."""
    from reloom.conversion.extracting import Extraction

    writing.convert(src, dst, Extraction.asked(rank, linear_only, **writing.keywords))
