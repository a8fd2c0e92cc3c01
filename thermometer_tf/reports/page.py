"""A report as one HTML page that loads nothing and runs nothing."""

import base64
import collections
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from thermometer_tf.reports.report import ENSEMBLE, Report
from thermometer_tf.settings.outputs import PAGE_MARK
from thermometer_tf.text import printable

_FIGURES = {
    "clean_accuracy": "Clean",
    "robust_accuracy": "Worst case",
    "certified_accuracy": "Proved",
}
_COLOURS = {"proved": "#1b7837", "open": "#e0b000", "broken": "#d6604d", "wrong": "#777777"}
_MEANINGS = {
    "proved": "no image in the ball is misclassified",
    "open": "neither proved nor broken",
    "broken": "an attack found a misclassified image",
    "wrong": "misclassified with no attack",
}
_HEAD = f"""<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">{PAGE_MARK}
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Robustness report</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }}
table {{ border-collapse: collapse; margin: 1em 0 }}
th, td {{ padding: .2em 1.2em .2em 0; border-bottom: 1px solid #ddd; text-align: left }}
td, figcaption {{ overflow-wrap: break-word; max-width: 45em }}
.bar {{ display: flex; height: 1.6em }}
figure {{ display: inline-block; vertical-align: top; width: 270px; margin: 0 1.5em 1em 0 }}
figure img {{ width: 86px; margin-right: 4px; image-rendering: pixelated }}
figcaption {{ font-size: 13px }}
</style>
<h1>Robustness report</h1>"""


def page(reports: list[Report]) -> str:
    first = reports[0]
    settings = {k: v for k, v in (first.settings | first.versions).items() if k != "config"}
    parts = [
        _HEAD,
        _tag(
            "p",
            f"{first.examples} images. The attacker may move each pixel by up to epsilon, as a "
            "share of the full range. True robust accuracy lies between what is proved and the "
            "worst case over all attacks. Brackets hold 95% intervals.",
        ),
        *(_tag("p", note) for note in first.notes),
        *([_curve(reports)] if len(reports) > 1 else []),
        *(part for report in reports for part in _section(report)),
        _tag("h2", "Settings"),
        _table(["Setting", "Value"], settings.items()),
    ]
    return "\n".join([*parts, "</html>\n"])


def _section(report: Report) -> Iterable[str]:
    yield _tag("h2", f"Epsilon {report.epsilon:.4g}")
    yield _table(list(_FIGURES.values()), [_cells(vars(report))])
    counts = collections.Counter(image.verdict for image in report.images)
    bars = (f'<div style="flex:{counts[v]};background:{c}"></div>' for v, c in _COLOURS.items())
    yield f'<div class="bar">{"".join(bars)}</div>'
    for verdict, meaning in _MEANINGS.items():
        key = f'<span style="color:{_COLOURS[verdict]}">&#9632;</span>'
        yield f"<div>{key} {counts[verdict]} {verdict}: {meaning}</div>"
    if report.diagnostics:
        yield _tag("h3", "Diagnostics")
        checks = (("pass" if d.passed else "WARNING", d.message) for d in report.diagnostics)
        yield _table(["Result", "Finding"], checks)
    yield _tag("h3", "Classes")
    classes = ([row["name"], row["examples"], *_cells(row)] for row in report.per_class)
    yield _table(["Class", "Images", *_FIGURES.values()], classes)
    yield _tag("h3", "Attacks")
    attacks = (
        [name.replace(ENSEMBLE, "+ "), _share(attack["accuracy"], attack["interval"])]
        for name, attack in report.attacks.items()
    )
    yield _table(["Attack (+ is on top of those above)", "Accuracy"], attacks)
    if shown := [(image, image.pictures) for image in report.images if image.pictures]:
        yield _tag("h3", "Broken images")
        yield _tag(
            "p", "Each shows the original, the attacked image, and their difference enlarged."
        )
    for image, (original, attacked) in shown:
        change = 0.5 + (attacked - original) / max(2 * report.epsilon, 1e-9)
        pictures = map(
            _picture, (original, attacked, change), ("original", "attacked", "difference")
        )
        caption = f"Image {image.name}, class {image.label}: broken by {image.attack}"
        yield f"<figure>{''.join(pictures)}{_tag('figcaption', caption)}</figure>"


def _curve(reports: list[Report]) -> str:
    from matplotlib.figure import Figure

    ordered = sorted(reports, key=lambda report: report.epsilon)
    axes = (figure := Figure((6, 3.4), layout="constrained")).subplots()
    for (name, label), verdict in zip(_FIGURES.items(), ("wrong", "broken", "proved"), strict=True):
        values = 100 * np.array([getattr(report, name) for report in ordered], float)
        axes.plot([r.epsilon for r in ordered], values, "o-", label=label, color=_COLOURS[verdict])
    axes.set(xlabel="Epsilon", ylabel="Accuracy, %", ylim=(-3, 103))
    axes.legend()
    figure.savefig(file := io.BytesIO(), format="svg")
    return _embedded(file, "svg+xml", "Accuracy against epsilon")


def _picture(pixels: np.ndarray, description: str) -> str:
    levels = np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)
    image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0])
    image.thumbnail((256, 256))
    image.save(file := io.BytesIO(), "png")
    return _embedded(file, "png", description)


def _embedded(file: io.BytesIO, kind: str, description: str) -> str:
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/{kind};base64,{data}">'


def _cells(figures: dict[str, Any]) -> list[str]:
    return [_share(figures[name], figures["intervals"][name]) for name in _FIGURES]


def _share(value: float | None, interval: Sequence[float]) -> str:
    return "-" if value is None else f"{value:.2%} ({interval[0]:.1%} to {interval[1]:.1%})"


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [[_tag("th", name) for name in header], *([_tag("td", x) for x in row] for row in rows)]
    return "<table>" + "\n".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"


def _tag(name: str, text: object) -> str:
    return f"<{name}>{html.escape(printable(str(text)))}</{name}>"
