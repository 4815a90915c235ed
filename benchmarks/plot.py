"""The page's pictures: the throughput of every loader, and the distance over a pass."""

import matplotlib
from matplotlib.figure import Figure as Canvas

from benchmarks.order_tables import POINTS, SHUFFLERS, UNEVEN
from benchmarks.ratios import Figure, number
from benchmarks.tables import LOADERS

OURS, PEER, FLOOR = "#1f6fb2", "#9a9a9a", "#dcdcdc"
_LINES = {"samestep": OURS, "datasets": "#e69f00", "zephon": "#009e73", "litdata": "#cc79a7", "global": "#000000"}


def draw_throughput(runs, path):
    canvas = Canvas(figsize=(8, 8.5), layout="constrained")
    panels = canvas.subplots(len(LOADERS), height_ratios=[len(cases) for cases in LOADERS.values()])
    for panel, (work, cases) in zip(panels, LOADERS.items(), strict=True):
        rates = {label: rate / 1e6 for case, label in cases.items() if (rate := Figure(case).value(runs))}
        colors = [OURS if "samestep" in label else FLOOR if "floor" in label else PEER for label in rates]
        panel.bar_label(panel.barh(list(rates), list(rates.values()), color=colors), fmt=number, padding=3)
        panel.set_title(work, loc="left", fontweight="bold", fontsize="medium")
        panel.invert_yaxis()
        panel.margins(x=0.08, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("million tokens per CPU-second (more is better)")
    _save(canvas, path)


def draw_distances(runs, path):
    canvas = Canvas(figsize=(9, 8), layout="constrained")
    *panels, key = canvas.subplots(3, 2).flat
    for panel, (corpus, work) in zip(panels, UNEVEN.items(), strict=True):
        for loader, label in (SHUFFLERS | {"global": "global shuffle"}).items():
            course = Figure(f"fairness.{corpus}_{loader}", "course").value(runs) or []
            percents = [100 * (point + 0.5) / POINTS for point in range(len(course))]
            style = {"linestyle": "--" if "equal" in loader else "-", "linewidth": 2.2 if loader == "samestep" else 1}
            panel.plot(percents, course, label=label, color=_LINES[loader.removesuffix("_equal")], **style)
        panel.set_title(work, loc="left", fontweight="bold", fontsize="medium")
        panel.set(xlim=(0, 100), ylim=(0, 1), xlabel="% of the pass", ylabel="distance (less is better)")
        panel.spines[["top", "right"]].set_visible(False)
    key.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    key.axis("off")
    _save(canvas, path)


def _save(canvas, path):
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samestep"}):
        canvas.savefig(path, metadata={"Date": None})
