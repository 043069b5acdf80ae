"""The report for a whole model: where its step's time went, before and after the patch."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from ..export.output import write_output
from ..export.patch import Layer
from ..export.patch_check import Verdict
from . import page

FILE = "report.html"
OUTSIDE = "Outside any layer"
LEAST_SHOWN = 0.005  # Of the step.


def write(layers: Sequence[Layer], verdict: Verdict, runs_dir: Path) -> Path:
    """Each run's own report goes in its folder, and the model's beside those folders."""
    for layer in layers:
        write_output(layer.archive, layer.archive.store.folder / FILE, page.render(layer.archive))
    text = (
        page._templates()
        .get_template("model.html.j2")
        .render(
            verdict=verdict,
            layers=layers,
            links={layer: f"./{quote(layer.archive.store.folder.resolve().name)}/{FILE}" for layer in layers},
            rows=_rows(verdict, {layer.spec["step"]["layer"] for layer in layers if not layer.left_out}),
            style=Markup((page.HERE / "report.css").read_text(encoding="utf-8")),
        )
    )
    write_output(layers[0].archive, runs_dir / FILE, text)
    return runs_dir / FILE


def _rows(verdict: Verdict, patched: set[str]) -> list[tuple[str, float, float | None]]:
    """Each layer's time before and after, both as shares of the step without the patch."""
    before, after = verdict.before, verdict.after
    names = sorted(before | after, key=lambda name: -before.get(name, 0))
    names = [name for name in names if name in patched or before.get(name, 0) >= LEAST_SHOWN]
    scale = verdict.patched_us / verdict.original_us if verdict.patched_us and verdict.original_us else None

    def shares(of: dict[str, float]) -> list[float]:
        shown, total = [of.get(name, 0.0) for name in names], sum(of.values())
        return [*shown, max(0.0, total - sum(shown)), max(0.0, 1 - total)]

    rows = zip([*names, "Other layers", OUTSIDE], shares(before), shares(after), strict=True)
    return [(name, old, scale and scale * new) for name, old, new in rows] if before else []
