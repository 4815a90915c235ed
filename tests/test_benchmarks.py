"""The benchmark page's arithmetic and text, on made-up figures. Nothing is timed here."""

import ast
import tomllib
from importlib.util import find_spec

import pytest

from benchmarks import page
from benchmarks.ratios import Figure, Row, best
from benchmarks.tables import ROWS


def passes(*cpu_seconds):
    return [{"cpu_seconds": seconds, "tokens": 120e6, "samples": 1000} for seconds in cpu_seconds]


def render(runs, explanations=None):
    results = {"runs": runs, "machine": {"hardware": "an abacus", "versions": "beads 1.0"}}
    return page.render(results, explanations or {})


def test_a_case_counts_with_its_cheapest_run():
    figures = best(passes(3, 2, 4))
    assert (figures["rate"], figures["sample_us"], figures["batch_us"]) == (60e6, 2000, 16000)


@pytest.mark.parametrize(
    ("target", "inverse", "ratio", "holds"),
    [
        (("≥", 2), False, 0.25, False),
        (("≥", 4), True, 4, True),
        (("≤", 0.25), False, 0.25, True),
        (("<", 0.25), False, 0.25, False),
        (("=", 1), False, 0.25, False),
        (None, False, 0.25, None),
    ],
)
def test_the_verdict_follows_from_ratio_and_target(target, inverse, ratio, holds):
    row = Row("name", "work", Figure("a", "seconds"), "peer", Figure("b", "seconds"), target, inverse)
    runs = {"a": [{"seconds": 1}], "b": [{"seconds": 4}]}
    assert (row.result(runs), row.holds(runs)) == (ratio, holds)


def test_the_page_shows_figures_ratio_target_and_verdict():
    runs = {"rows.samestep": passes(1), "rows.grain_equal": passes(3), "rows.datasets_equal": passes(1.5)}
    text = render(runs | {"waiting.rows": [{"share": 0.0125}]})
    assert "| 120 M tokens/s | Grain, equal shuffle: 40.0 M tokens/s | 3.00x | ≥ 2x | yes |" in text
    assert "| datasets, equal shuffle: 80.0 M tokens/s | 1.50x | ≥ 2x | **no** |" in text
    assert "| 1.25% |  |  | < 2% | yes |" in text
    assert "\n2 of the " in text and "an abacus" in text and "beads 1.0" in text


def test_a_case_that_failed_or_did_not_run_never_holds():
    text = render({"rows.samestep": passes(1), "rows.grain_equal": []})
    assert text.count("| not measured |") == len(ROWS)
    assert "\n0 of the " in text


def test_an_explanation_is_shown_once_and_only_while_a_target_is_missed():
    peers = {"rows.grain_equal": passes(3), "rows.datasets_equal": passes(3)}
    explanations = {"rows.samestep/rows.": "Decoding takes most of the time.", "rows": "A vaguer reason."}
    missing = render(peers | {"rows.samestep": passes(2)}, explanations)
    assert "1.50x beside Grain, equal shuffle; the target is ≥ 2x." in missing
    assert missing.count("Decoding takes most of the time.") == 1 and "vaguer" not in missing
    assert "Decoding takes" not in render(peers | {"rows.samestep": passes(1)}, explanations)


def test_rows_have_names_of_their_own_and_each_explanation_belongs_to_one():
    names = [row.name for row in ROWS]
    assert len(set(names)) == len(names)
    for beginning in tomllib.loads((page.HERE / "explanations.toml").read_text(encoding="utf-8")):
        assert any(name.startswith(beginning) for name in names), beginning


def test_all_that_the_benchmarks_import_from_samestep_exists():
    """The cases need the peers' packages, so the suite cannot import them."""
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in page.HERE.rglob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    for node in imports:
        if node.module.startswith("samestep"):
            module = __import__(node.module, fromlist=[each.name for each in node.names])
            assert all(hasattr(module, each.name) for each in node.names), ast.unparse(node)
        elif node.module.startswith("tests"):
            assert find_spec(node.module), ast.unparse(node)
