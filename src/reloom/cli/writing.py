"""The options that `convert`, `merge`, `edit` and `extract` all take."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand, TyperOption

from reloom.cli.arguments import Config, Drop, From, Json, Set, parse_settings
from reloom.cli.summary import report_on

if TYPE_CHECKING:
    from reloom.conversion.convert import Conversion

Src = Annotated[str, Argument(help="A checkpoint's folder or file, its URL, or a Hub id.")]
Dst = Annotated[str, Argument(help="The folder to create, or its URL.")]
_LAYOUT_OPTIONS = "reloom.layout_options"

# The help lists the options under these headings, in this order. A command's own come first.
_PURPOSES = {
    "Reading the source": "from_ config base set drop pick optimizer",
    "The output": "to dtype quantize like max_shard_size accept",
    "For some layouts": "tp pp vpp ep etp stage_layers impl grouped_gemm global_batch_size for_",
    "Checking": "check dry_run json",
    "Runs and large checkpoints": "iterations watch overwrite resume workers ray",
}
_EXAMPLES = {
    "convert": """
        convert HuggingFaceTB/SmolLM2-135M-Instruct start --to megatron --check
        convert run/checkpoints exports --config start --watch
        convert my-lora merged --base owner/model --quantize fp8""",
    "merge": """
        merge run average --last 5
        merge tuned-a tuned-b joined --method ties --base owner/model""",
    "edit": """
        edit owner/model smaller --layers 0-9,20-29
        edit run next --tokenizer new --experts 8 --experts-per-token 2""",
    "extract": "extract tuned lora --base owner/model --rank 16",
}


class WithLayoutOptions(TyperCommand):
    """Gains the layouts' flags only when it is used, since importing the layouts would slow `reloom --help`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from reloom.layouts.registry import declared_options, option_help

        declared = declared_options()
        self.params = [param for param in self.params if param.name not in declared] + [
            TyperOption(
                param_decls=[name, option.flag],
                type=option.kind,
                is_flag=option.kind is bool or None,
                metavar=option.metavar or None,
                help=option_help(name),
            )
            for name, (option, _) in declared.items()
        ]
        rest = super().parse_args(ctx, args)
        ctx.meta[_LAYOUT_OPTIONS] = {name: ctx.params.pop(name) for name in declared}
        return rest

    def format_options(self, ctx: Any, formatter: Any) -> None:
        from reloom.layouts.registry import declared_options

        purposes = {name: title for title, names in _PURPOSES.items() for name in names.split()}
        purposes |= {name: "For some layouts" for name in declared_options() if name not in purposes}
        places = {name: place for place, name in enumerate(purposes)}
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *_PURPOSES)
        }
        for param in sorted(self.get_params(ctx), key=lambda param: places.get(str(param.name), -1)):
            usual = "Options" if param.param_type_name == "option" else "Arguments"
            sections[purposes.get(str(param.name), usual)] += filter(None, [param.get_help_record(ctx)])
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)
        with formatter.section("Examples"):
            for example in _EXAMPLES[str(self.name)].strip().splitlines():
                formatter.write(f"  reloom {example.strip()}\n")


def _shared(
    to: Annotated[str, Option(metavar="LAYOUT", help="The layout to write; see `reloom layouts`.")] = "hf",
    from_: From = None,
    config: Config = None,
    base: Annotated[
        str | None,
        Option(
            metavar="PATH|HUB_ID",
            help="An adapter's base [the one that it records], or the model with a run's vision tower.",
        ),
    ] = None,
    set: Set = None,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="Cast to bf16, fp16, fp32 or fp64.")] = None,
    drop: Drop = None,
    pick: Annotated[
        str | None, Option(metavar="NAME", help="Which of several adapters or sets of weights, such as ema.")
    ] = None,
    accept: Annotated[
        list[str] | None, Option(metavar="NAME", help="Take a difference that a refusal named. Repeatable.")
    ] = None,
    optimizer: Annotated[
        bool, Option("--optimizer", help="Carry the training state too: master weights, moments, step.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Read the output back and compare every bit before publishing it.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Plan and report, but write nothing.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the checkpoint in DST once the new output is whole.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Finish an interrupted conversion to DST, if it is not finished.")
    ] = False,
    iterations: Annotated[
        str | None,
        Option(metavar="all|N,M", help="SRC is a run: export these saves, each to a folder in DST."),
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="SRC is a live run: export each save once it is complete.")
    ] = False,
    workers: Annotated[
        int | None, Option(metavar="N", help="Threads [as many as the storage rewards].")
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto, or local to start one."),
    ] = None,
    json: Json = False,
) -> None:
    """Only its signature is used."""


@dataclass(frozen=True)
class Writing:
    """The shared options, as they were given."""

    keywords: dict[str, Any]  # for `Conversion.of`
    iterations: str | None
    watch: bool
    json: bool

    def report_on(
        self, run: Callable[["Conversion"], Any], dst: str, made: "Conversion | None" = None
    ) -> None:
        from reloom.conversion.convert import Conversion

        report_on(run, made or Conversion.of(**self.keywords), dst, self.watch, self.json)

    def convert(self, src: str, dst: str, made: "Conversion | None" = None) -> None:
        def run(conversion: "Conversion") -> Any:
            if self.iterations is None and not self.watch:
                return conversion.run(src, dst)
            return conversion.run_on_saves(src, dst, self.iterations, self.watch)

        self.report_on(run, dst, made)


def writing_command(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared options, as its first parameter. It may declare one anew, to describe it."""
    shared, (_, *own) = inspect.signature(_shared).parameters, inspect.signature(command).parameters.values()
    names = [parameter.name for parameter in own]

    @wraps(command)
    def run(context: Context, **given: Any) -> None:
        keywords = {name: given[name] for name in shared} | context.meta[_LAYOUT_OPTIONS]
        keywords |= {
            "set": parse_settings(given["set"]),
            "drop": given["drop"] or (),
            "accept": given["accept"] or (),
        }
        writing = Writing(keywords, *(keywords.pop(name) for name in ("iterations", "watch", "json")))
        command(writing, **{name: given[name] for name in names})

    first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Context)
    parameters = [first, *own, *(parameter for name, parameter in shared.items() if name not in names)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
