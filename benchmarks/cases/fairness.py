"""How far the make-up of a step lies from the corpus's, over a pass."""

from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

from benchmarks import shufflers, uneven
from benchmarks.corpora import made
from benchmarks.order_tables import POINTS, UNEVEN
from benchmarks.shufflers import STEP
from benchmarks.timing import Case, Clock
from samestep import Loader

IS_TIMED = False


def prepare():
    for corpus in (*UNEVEN, "web"):
        _rows(corpus)
    for corpus in UNEVEN:
        shufflers.litdata_folder(corpus)


def _rows(corpus):
    """Each row's label and file."""

    def write(folder):
        blocks = shufflers.stream(corpus).select_columns(["label", "file"]).with_format("arrow").iter(2**16)
        np.save(folder / "rows.npy", np.hstack([[block["label"], block["file"]] for block in blocks]).astype(np.int16))

    return np.load(made(f"rows-{corpus}", write) / "rows.npy")


def _step(batch):
    """Its make-up, and how many files of equal shares would be as varied as its files are."""
    labels, files = (np.bincount(batch[name], minlength=uneven.LABELS) / STEP for name in ("label", "file"))
    return *labels, 1 / (files**2).sum()


def _figures(labels, batches, tenths=10):
    count, make_up = len(labels) // STEP * tenths // 10, np.bincount(labels, minlength=uneven.LABELS) / len(labels)
    steps = np.array([_step(batch) for batch in islice(batches, count)])
    assert len(steps) == count, f"the pass ended after {len(steps)} of {count} steps"
    errors = steps[:, :-1] - make_up
    distances = np.abs(errors).sum(axis=1) / 2

    def means(values, parts=tenths):
        return np.array([part.mean(axis=0) for part in np.array_split(values, min(parts, count))])

    return {
        "distance": means(distances).max(),
        "distance_spread": means(distances).max() / means(distances).min(),
        "files_spread": means(steps[:, -1]).max() / means(steps[:, -1]).min(),
        "gap_points": 100 * np.abs(means(errors)).max(),
        "course": means(distances, POINTS * tenths // 10).round(4).tolist(),
    }


def _shuffled(corpus, build, tenths=10):
    labels, size = _rows(corpus)[0], sum(Path(path).stat().st_size for path in uneven.files(corpus))
    clock, read = Clock(), _bytes_read()
    figures = _figures(labels, build({corpus: 1.0}), tenths)
    return figures | {"peak_mib": clock.read()["peak_mib"], "times_read": (_bytes_read() - read) / size}


def _bytes_read():
    return psutil.Process().io_counters().read_chars


def _global_shuffle(corpus):
    rows = np.random.default_rng(0).permutation(_rows(corpus), axis=1)
    steps = np.split(rows, range(STEP, rows.shape[1], STEP), axis=1)
    return _figures(rows[0], ({"label": labels, "file": files} for labels, files in steps))


def _second_pass():
    """The share of the second pass's first tenth that was in the first pass's first tenth. Chance gives a tenth."""
    loader, count = Loader(shufflers.stream("sorted"), STEP), _rows("sorted").shape[1] // STEP // 10
    first, second = (np.concatenate([each["row"] for each in loader][:count]) for _ in range(2))
    return {"share": np.isin(second, first).mean()}


def _tenths(corpus, loader):
    """The slow peers would take minutes over the sorted files. Their first tenth cannot be worse than their worst."""
    return 1 if corpus == "sorted" and loader.startswith(("zephon", "litdata")) else 10


_MEASURES = {
    "web_samestep": partial(_shuffled, "web", shufflers.LOADERS["samestep"]),
    "second_pass": _second_pass,
    "zephon_random": partial(_shuffled, "domains", partial(shufflers.zephon_batches, shuffle_block_size="global")),
    **{
        f"{corpus}_{name}": partial(_shuffled, corpus, build, _tenths(corpus, name))
        for name, build in shufflers.LOADERS.items()
        for corpus in UNEVEN
    },
    **{f"{corpus}_global": partial(_global_shuffle, corpus) for corpus in (*UNEVEN, "web")},
}
CASES = {name: Case(measure, runs=1) for name, measure in _MEASURES.items()}
