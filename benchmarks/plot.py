"""The throughput of every loader, as bars."""

import matplotlib
from matplotlib.figure import Figure as Canvas

from benchmarks.ratios import Figure, number
from benchmarks.tables import LOADERS

OURS, PEER, FLOOR = "#1f6fb2", "#9a9a9a", "#dcdcdc"


def draw(runs, path):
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
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samestep"}):
        canvas.savefig(path, metadata={"Date": None})
