"""One run through a withdrawn file, a new source, an annealing mix and a fourfold sequence length, for any framework.

Each token tells its document and its place there, so an audit can follow them all.
"""

from itertools import chain
from typing import NamedTuple

from tests.support.corpora import Audit, Corpus
from tests.support.data import document

FIRST_OF_CODE, VOCABULARY = 140, 20480
SAVE_INTERVAL, LAST_STEP = 3, 45


class Launch(NamedTuple):
    """It resumes from the latest checkpoint, if any, and saves every `SAVE_INTERVAL` steps."""

    section: dict
    ranks: int
    seq_length: int
    global_batch_size: int
    until: int
    is_killed: bool = False
    """True if it gets SIGKILL after the step `until`."""


def tokens_of(ids):
    return {token for number in ids for token in document(number)["input_ids"]}


def go_through_revisions(folder, run):
    """`run(launch)` adds "pack" to the section, and gives the samples of each step that it trained, by its number."""
    web, code = Corpus(folder / "web", "jsonl"), Corpus(folder / "code", "parquet")
    for part in range(6):
        web.write(f"part-{part}", range(20 * part, 20 * part + 20))
    code.write("part-0", range(FIRST_OF_CODE, 200))
    audits = Audit(tokens_of(web.ids())), Audit(tokens_of(code.ids()))

    def section(revise_at=None, **weights):
        data = {"web": {"path": "json", "data_files": str(web.folder / "*")}}
        data |= {"code": {"path": "parquet", "data_files": str(code.folder / "*")}}
        data = {name: data[name] | {"weight": weight} for name, weight in weights.items()}
        return {"data": data, "seed": 5, "lanes": 6, "shuffle_buffer": 48, "repeat": True, "revise_at": revise_at}

    def audited(steps, first, last):
        """The samples of these steps, which must be all that were trained."""
        assert list(steps) == list(range(first, last + 1))
        samples = list(chain(*steps.values()))
        for token in chain(*samples):
            audits[token // 100 >= FIRST_OF_CODE].trained(token)
        return samples

    def from_code(samples):
        return sum(sample[0] // 100 >= FIRST_OF_CODE for sample in samples)

    first = audited(run(Launch(section(web=1), 2, 4, 8, until=3)), 1, 3)

    # The file that the last sample came from is open, and is deleted.
    withdrawn = f"part-{first[-1][0] // 2000}"
    assert tokens_of(web.ids(withdrawn)) - set(chain(*first))
    web.remove(withdrawn)
    audits[0].change(tokens_of(web.ids()))
    mixed = section(24, web=3, code=1)
    killed = run(Launch(mixed, 1, 4, 8, until=8, is_killed=True))
    resumed = run(Launch(mixed, 4, 4, 8, until=9))
    assert [killed[7], killed[8]] == [resumed[7], resumed[8]]
    second = audited(killed | resumed, 4, 9)
    assert from_code(second) == 12

    annealing = section(72, web={"0": 1, "96": 1}, code={"0": 1, "96": 2})
    third = audited(run(Launch(annealing, 2, 16, 2, until=LAST_STEP)), 10, LAST_STEP)
    assert (from_code(third[:24]), from_code(third[24:])) == (12, 32)
    assert len(third[0]) - len(first[0]) == 12
    assert set(chain(*first, *second, *third)) >= tokens_of(web.ids() + code.ids())
