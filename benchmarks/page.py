"""Writes the page: the figures go into template.md, with the texts of explanations.toml for the targets that miss."""

import tomllib
from pathlib import Path
from string import Template

from benchmarks.order_tables import BESIDE_PEERS, COSTS, FAIRNESS, SHUFFLERS
from benchmarks.ratios import Figure
from benchmarks.tables import BALANCING, INTERFACES, LOADERS, MODELLED, MODELLED_PEERS, REMOTE, ROWS, TARGETS

HERE = Path(__file__).parent
_HEADER = ["work", "samestep", "compared with", "ratio", "target", "holds"]


def write(results, folder):
    from benchmarks import plot

    plot.draw_throughput(results["runs"], folder / "benchmarks.svg")
    plot.draw_distances(results["runs"], folder / "fairness.svg")
    explanations = tomllib.loads((HERE / "explanations.toml").read_text(encoding="utf-8"))
    path = folder / "benchmarks.md"
    path.write_text(render(results, explanations), encoding="utf-8")
    for row in _missed(results["runs"]):
        if _explanation_name(row, explanations) is None:
            print(f'explanations.toml has no text for "{row.name}", which misses its target.')
    return path


def render(results, explanations):
    runs = results["runs"]
    targets = [row for row in ROWS if row.target]
    return Template((HERE / "template.md").read_text(encoding="utf-8")).substitute(
        results["machine"],
        score=f"{sum(bool(row.holds(runs)) for row in targets)} of the {len(targets)}",
        targets=_comparisons(TARGETS, runs),
        fairness=_comparisons(FAIRNESS, runs),
        shufflers=_shufflers(runs),
        costs=_comparisons(COSTS, runs),
        interfaces=_comparisons(INTERFACES, runs),
        remote=_comparisons(REMOTE, runs),
        balancing=_comparisons(BALANCING, runs),
        modelled=_modelled(runs),
        loaders=_loaders(runs),
        misses=_misses(runs, explanations),
    )


def touched_rows(runs, cases):
    """The comparisons that these cases have a part in."""
    rows = [row for row in ROWS if any(each and set(each.cases) & set(cases) for each in (row.ours, row.theirs))]
    return _comparisons(rows, runs)


def _comparisons(rows, runs):
    return _table(_HEADER, [row.cells(runs) for row in rows])


def _modelled(runs):
    def peers(row):
        figures = (Figure(row.ours.case, key) for key in MODELLED_PEERS)
        return [figure.show(figure.value(runs)) for figure in figures]

    return _table([*_HEADER, *MODELLED_PEERS.values()], [row.cells(runs) + peers(row) for row in MODELLED])


def _shufflers(runs):
    def cells(beginning, key):
        figures = (Figure(beginning + loader, key) for loader in SHUFFLERS)
        return [figure.show(figure.value(runs)) for figure in figures]

    return _table(["work", *SHUFFLERS.values()], [[work, *cells(*line)] for work, line in BESIDE_PEERS.items()])


def _loaders(runs):
    def cells(case):
        figures = (Figure(case, key) for key in ("rate", "first_seconds", "peak_mib"))
        return [figure.show(figure.value(runs)) for figure in figures]

    rows = [[work, label, *cells(case)] for work, cases in LOADERS.items() for case, label in cases.items()]
    return _table(["work", "loader", "per CPU-second", "first batch", "peak memory"], rows)


def _missed(runs):
    return [row for row in ROWS if row.holds(runs) is False]


def _explanation_name(row, explanations):
    """The row's own name, or else the longest beginning of it that has a text."""
    return max((name for name in explanations if row.name.startswith(name)), key=len, default=None)


def _misses(runs, explanations):
    sharing = {}
    for row in _missed(runs):
        work, ours, _, ratio, target, _ = row.cells(runs)
        line = f"- **{work}**: " + (f"{ratio} beside {row.against}" if ratio else ours) + f"; the target is {target}."
        sharing.setdefault(_explanation_name(row, explanations), []).append(line)
    blocks = ["\n".join([*lines, "", explanations.get(name, "").strip()]).strip() for name, lines in sharing.items()]
    return "\n\n".join(blocks) or "No measured target is missed."


def _table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])
