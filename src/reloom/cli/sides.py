"""What `diff` and `verify` share: options that can be aimed at one of two checkpoints, and their heading."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from reloom.cli.arguments import parse_settings
from reloom.cli.output import by_reason, pasteable, say, say_table
from reloom.errors import ReloomError

if TYPE_CHECKING:
    from reloom.compare.sides import Side
    from reloom.families.setting_differences import SettingDifference

Checkpoint = Annotated[str, Argument(help="A checkpoint's folder or file, or a Hub id.")]
From = Annotated[
    list[str] | None, Option("--from", metavar="[a:|b:]LAYOUT", help="The layout. Detected if not given.")
]
Config = Annotated[
    list[str] | None,
    Option(metavar="[a:|b:]PATH", help="A Hugging Face config, which overrides the checkpoint's."),
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="[a:|b:]KEY=VALUE", help="One setting, by its Hugging Face key. Repeatable."),
]
Drop = Annotated[
    list[str] | None,
    Option(metavar="[a:|b:]GLOB", help="Tensors to leave out, by stored name or role. Repeatable."),
]
Atol = Annotated[float, Option(metavar="X", help="Values agree if |a - b| <= atol + rtol * |b|.")]
Rtol = Annotated[float, Option(metavar="X", help="See --atol.")]


def reading_keywords(
    from_: list[str] | None, config: list[str] | None, set: list[str] | None, drop: list[str] | None
) -> dict[str, Any]:

    def keywords(aim: str) -> dict[str, Any]:
        return {
            "from_": _single("--from", _aimed_at(aim, from_)),
            "config": _single("--config", _aimed_at(aim, config)),
            "set": parse_settings(_aimed_at(aim, set)),
            "drop": _aimed_at(aim, drop),
        }

    return keywords("") | {"for_a": keywords("a:"), "for_b": keywords("b:")}


def _aimed_at(aim: str, values: list[str] | None) -> list[str]:
    def aim_of(value: str) -> str:
        return value[:2].lower() if value[:2].lower() in ("a:", "b:") else ""

    return [value[len(aim) :] for value in values or [] if aim_of(value) == aim]


def _single(flag: str, values: list[str]) -> str | None:
    if len(values) > 1:
        raise ReloomError(f"{flag} is given twice. For one each, write {flag} a:VALUE {flag} b:VALUE.")
    return values[0] if values else None


def say_sides(a: "Side", b: "Side") -> None:
    for letter, side in (("A", a), ("B", b)):
        say(f"{letter}: {pasteable(side.path)} ({', '.join(filter(None, [side.layout, side.dtype]))})")
        for line in by_reason(side.left_out, most=3):
            say(f"   not compared: {line}")


def say_settings(title: str, settings: list["SettingDifference"]) -> None:
    if settings:
        say(f"\n{title}")
        say_table(
            [("Setting", "A", "B"), *((s.name, _brief(s.a), _brief(s.b)) for s in settings)], indent="  "
        )


def _brief(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= 120 else f"{text[:117]}..."
