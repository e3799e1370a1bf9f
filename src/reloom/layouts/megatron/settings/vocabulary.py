"""How many rows of a padded embedding belong to the vocabulary, by the run's own record."""

from reloom.families.request import Request
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger


def recorded_size(args: Config, rows: int, request: Request, ledger: Ledger) -> int:
    """Gives all `rows` where nothing says that fewer are."""
    tokenizer = setting(args, "tokenizer_type", str, "")
    # A tokenizer that is read from a file ignores --vocab-size.
    is_recorded = tokenizer.startswith(("Null", "TikToken")) or not tokenizer
    is_placeholder = args.get("vocab_size") == -1  # A fork with a tokenizer option of its own leaves it so.
    recorded = setting(args, "vocab_size", int, 0) if is_recorded and not is_placeholder else 0
    is_stated = request.stated("vocab_size") is not None
    if tokenizer == "NullTokenizer" and 0 < recorded < rows and "null_tokenizer_eod_id" not in args:
        # Releases without that argument add a token for the end of a document. Only the training loop, which sets
        # curr_iteration, feeds it to the model.
        if "curr_iteration" in args:
            return recorded + 1
        if not is_stated:
            ledger.remarks.dropped[f"the row of token {recorded}"] = (
                "NullTokenizer's end of a document, which only Megatron's training loop feeds to a model, and this one "
                f"never went through it; --set vocab_size={recorded + 1} keeps it"
            )
    if recorded or is_stated:
        return recorded or setting({"vocab_size": request.stated("vocab_size")}, "vocab_size", int)
    ledger.remarks.note(
        f"The run does not record its vocabulary's size, so all {rows:,} rows are kept, padding included. "
        "--set vocab_size=N settles it."
    )
    return rows


def held_to_the_run(size: int, args: Config, rows: int, request: Request, ledger: Ledger) -> int:
    """Gives `size`, or more if it comes from another model's config and the run used more."""
    if size >= rows or "vocab_size" in request.overrides or "vocab_size" not in request.given:
        return size
    if (recorded := recorded_size(args, rows, request, Ledger())) > size:
        ledger.remarks.note(
            f"--config has {size:,} tokens, but the run records {recorded:,}, as after tokens were added. All are kept."
        )
        return recorded
    ranks = setting(args, "tensor_model_parallel_size", int, 1)
    multiple = setting(args, "make_vocab_size_divisible_by", int, 0) * ranks
    is_padded_by_megatron = multiple and args.get("tokenizer_type") and not rows % multiple
    if is_padded_by_megatron and size <= rows - multiple:
        ledger.remarks.note(
            f"--config has {size:,} tokens, but the run's {rows:,} rows are more than padding to a multiple of "
            f"{multiple:,} explains, as after tokens were added. All are kept; --set vocab_size=N trims them."
        )
        return rows
    return size
