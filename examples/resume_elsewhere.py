"""Trains one small Qwen3 under DeepSpeed, Megatron-LM, MaxText and FSDP2 in turn, and draws its loss.

Run `scripts/test-frameworks maxtext` once to install the frameworks, then `python -m examples.resume_elsewhere`.
"""

import sys
import tempfile
from pathlib import Path

import reloom
from tests.frameworks.maxtext.judge import COURSE, started, take
from tests.frameworks.resuming import course
from tests.frameworks.resuming.relay import Stretch, run, unbroken
from tests.models import saved

LEGS = [
    ("deepspeed", 3, {"stage": 2}, "DeepSpeed ZeRO 2"),
    ("megatron", 4, {"tp": 2, "pp": 2}, "Megatron TP 2, PP 2"),
    ("maxtext", 4, {}, "MaxText, 4 devices"),
    ("fsdp", 2, {}, "FSDP2, 2 ranks"),
]
STEPS_EACH = 10
LEFT, TOP, WIDTH, HEIGHT = 50, 36, 660, 260


def in_maxtext(start: Path, stretch: Stretch) -> list[float]:
    assert stretch.save
    place = stretch.save / "checkpoints" if stretch.has_state else stretch.save.with_suffix(".weights")
    report = reloom.convert(stretch.source, place, "maxtext", config=start, optimizer=stretch.has_state)
    flags = [
        *report.load_flags,
        "enable_tensorboard=true",
    ]  # The next conversion finds the flags in that log.
    steps = range(stretch.start, stretch.stop)
    with started() as maxtext:
        if stretch.has_state:
            return take(maxtext, flags, stretch.save, steps)
        flags += [*COURSE.split(), f"load_parameters_path={place}/0/items"]
        batches = [course.batch(step).tolist() for step in steps]
        return maxtext.call("steps", flags=flags, run=stretch.save, batches=batches, stop=len(steps))


def train(work: Path) -> tuple[list[float], list[float], list[float]]:
    """The losses of the unbroken run, of the one that keeps its state, and of the one that loses it."""
    start = saved(
        work / "start", "qwen3", vocab_size=course.VOCABULARY, num_hidden_layers=2, pad_token_id=None
    )
    sources, losses = {True: start, False: start}, {True: [], False: []}
    for number, (framework, ranks, options, _) in enumerate(LEGS):
        first = number * STEPS_EACH
        stretches = [
            Stretch(
                source,
                first,
                first + STEPS_EACH,
                keeps and number > 0,
                work / f"{framework}-{keeps}",
                options,
            )
            for keeps, source in sources.items()
        ]
        if framework == "maxtext":
            taken = [in_maxtext(start, stretch) for stretch in stretches]
        else:
            taken = run(framework, ranks, start, stretches)
        for keeps, stretch, found in zip(losses, stretches, taken, strict=True):
            sources[keeps] = stretch.save
            losses[keeps] += found
    return unbroken(start, len(LEGS) * STEPS_EACH), losses[True], losses[False]


def picture(whole: list[float], kept: list[float], lost: list[float]) -> str:
    low, high = min(*whole, *lost) - 0.05, max(*whole, *lost) + 0.05

    def x(step: float) -> float:
        return round(LEFT + WIDTH * (step - 0.5) / len(whole), 1)

    def y(loss: float) -> float:
        return round(TOP + HEIGHT * (high - loss) / (high - low), 1)

    def text(at: float, down: float, words: object, anchor: str = "middle") -> str:
        return f'<text x="{at}" y="{down}" text-anchor="{anchor}">{words}</text>'

    parts = ['<rect width="730" height="340" fill="white"/>', text(LEFT + WIDTH / 2, 332, "step")]
    for number, (*_, title) in enumerate(LEGS):
        first, shade = number * STEPS_EACH + 0.5, "#eef1f5" if number % 2 else "#f8f9fb"
        parts.append(
            f'<rect x="{x(first)}" y="{TOP}" width="{WIDTH / len(LEGS)}" height="{HEIGHT}" fill="{shade}"/>'
        )
        parts.append(text(x(first + STEPS_EACH / 2), TOP - 10, title))
    parts += [text(x(step), TOP + HEIGHT + 16, step) for step in range(5, len(whole) + 1, 5)]
    parts += [text(LEFT - 6, y(n / 2) + 4, n / 2, "end") for n in range(int(2 * low) + 1, int(2 * high) + 1)]
    parts.append(text(LEFT - 6, TOP - 10, "loss", "end"))
    curves = [
        (whole, 'stroke="#b9c0ca" stroke-width="7"', "never interrupted"),
        (lost, 'stroke="#d9541e" stroke-width="1.8" stroke-dasharray="5 3"', "weights only"),
        (kept, 'stroke="#1456b8" stroke-width="1.8"', "reloom convert --optimizer"),
    ]
    for row, (losses, style, name) in enumerate(curves):
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in enumerate(losses, 1))
        down = TOP + HEIGHT - 56 + 20 * row
        parts.append(f'<polyline points="{points}" fill="none" stroke-linejoin="round" {style}/>')
        parts += [f'<path d="M{LEFT + 10} {down}h26" {style}/>', text(LEFT + 44, down + 4, name, "start")]
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 340" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        whole, kept, lost = train(Path(work))
    (file := Path(sys.argv[1] if sys.argv[1:] else "resume-elsewhere.svg")).write_text(
        picture(whole, kept, lost)
    )
    for name, losses in (("With --optimizer", kept), ("With the weights only", lost)):
        gap = max(abs(a - b) for a, b in zip(losses, whole, strict=True))
        print(f"{name}, the loss is at most {gap:.1e} from the unbroken run's.")
    print(f"Drew {file}.")


if __name__ == "__main__":
    main()
