"""Chains of revisions and resumes, against an oracle of sets: within a pass nothing comes twice and nothing is lost."""

import os
import random
from itertools import count, islice

import pytest

from samestep import Pack, mix
from tests.support.corpora import KINDS, Audit, Corpus
from tests.support.data import Job, document, in_order, samples_of, through_json
from tests.support.ranks import run_threads

CHAINS = int(os.environ.get("CHAINS", 24))
SOURCE_IDS = 10_000


class Run:
    """A run whose owner changes something at random at most restarts."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.log = random.Random(seed), folder, []
        self.corpora, self.audits, self.weights, self.ids = {}, {}, {}, {}
        self.packed, self.state, self.revise_at = seed % 2, None, None
        self.options = {"repeat": True}
        self.change_order()
        self.change_packing()
        self.add_source()
        self.is_mix = self.random.random() < 0.5
        if self.is_mix:
            self.add_source()

    def items(self, ids):
        return [token for n in ids for token in document(n)["input_ids"]] if self.packed else list(ids)

    def new_ids(self, name, other_than=None):
        size = self.random.choice([each for each in (2, 5, 11, 30, 70) if each != other_than])
        return list(islice(self.ids[name], size))

    def pick(self, *kinds):
        names = [name for name, weight in self.weights.items() if weight and self.corpora[name].kind in kinds]
        return self.random.choice(names) if names else None

    def add_source(self):
        name, self.is_mix = f"s{len(self.corpora)}", True
        self.ids[name] = count(len(self.corpora) * SOURCE_IDS + 1)
        corpus = self.corpora[name] = Corpus(self.folder / name, self.random.choice(KINDS))
        for number in range(self.random.randint(1, 5)):
            corpus.write(f"part-{number}", self.new_ids(name))
        self.audits[name], self.weights[name] = Audit(self.items(corpus.ids())), 1

    def remove_source(self):
        if sum(map(bool, self.weights.values())) > 1:
            del self.weights[self.pick(*KINDS)]

    def change_weights(self):
        """Removed sources return."""
        if self.is_mix:
            self.weights = {name: self.random.choice([0, 0.05, 1, 3]) for name in self.corpora}
            self.weights[self.random.choice(list(self.corpora))] = 1

    def add_file(self):
        corpus = self.corpora[name := self.pick(*KINDS)]
        ids = self.new_ids(name)
        corpus.write(file := f"{self.random.choice('apz')}-{ids[0]}", ids)
        self.audits[name].change(self.items(corpus.ids()), must=self.items(corpus.ids(file)))

    def remove_file(self):
        if (name := self.pick(*set(KINDS) - {"list"})) and len((corpus := self.corpora[name]).files) > 1:
            corpus.remove(self.random.choice(list(corpus.files)))
            self.audits[name].change(self.items(corpus.ids()))

    def replace_file(self):
        if name := self.pick(*set(KINDS) - {"list"}):
            corpus = self.corpora[name]
            old = self.items(corpus.ids(file := self.random.choice(list(corpus.files))))
            corpus.write(file, self.new_ids(name, other_than=len(corpus.files[file])))
            self.audits[name].change(self.items(corpus.ids()), must=self.items(corpus.ids(file)), replacing=old)

    def change_filter(self):
        if name := self.pick("jsonl", "jsonl.gz", "parquet"):
            self.corpora[name].dropped = self.random.choice([None, 3, 4, 5])
            self.audits[name].change(self.items(self.corpora[name].ids()))

    def change_order(self):
        choices = {"seed": range(4), "shuffle": [1, 1, 0], "lanes": [1, 2, 5, 64], "shuffle_buffer": [8, 25, 8192]}
        self.options |= {name: self.random.choice(values) for name, values in choices.items()}
        self.options["shuffle"] = bool(self.options["shuffle"])

    def change_packing(self):
        if self.packed:
            method = self.random.choice(["concat", "best_fit"])
            self.options["pack"] = Pack(self.random.choice([2, 5, 16, 40]), method=method)

    def revise(self):
        """One change to the files at most, since the audit takes each for a revision of its own."""
        of_files = [self.add_file, self.remove_file, self.replace_file, self.change_filter]
        others = [self.add_source, self.remove_source, self.change_weights, self.change_order, self.change_packing]
        for change in self.random.sample(others, self.random.randint(0, 2)) + self.random.sample(of_files, 1):
            self.log.append(change.__name__)
            change()
        self.revise_at = self.state["position"]

    def job(self, job, steps):
        sources = {name: (self.corpora[name].open(), weight) for name, weight in self.weights.items()}
        data = mix(sources) if self.is_mix else sources["s0"][0]

        def rank(topology):
            with job.loader(data, topology, revise_at=self.revise_at, **self.options) as loader:
                if self.state:
                    loader.load_state_dict(through_json(self.state))
                return list(map(samples_of, islice(loader, steps))), loader.state_dict()

        per_rank, states = zip(*run_threads(job.ranks, rank), strict=True)
        assert all(each == states[0] for each in states)
        return in_order(per_rank), states[0]

    def train(self, steps):
        job = Job(self.random.choice([1, 1, 2, 3]), self.random.randint(1, 3))
        self.log.append((job, steps, {n: (self.corpora[n].kind, w) for n, w in self.weights.items()}, {**self.options}))
        samples, state = self.job(job, steps)
        if self.random.random() < 0.2:
            assert self.job(Job(1, job.step_size), steps)[0] == samples, "the same checkpoint gives the same steps"
        self.state = state
        for item in (token for sample in samples for token in sample if token) if self.packed else samples:
            self.audits[f"s{(item // 100 if self.packed else item) // SOURCE_IDS}"].trained(item)


@pytest.mark.parametrize("seed", range(CHAINS))
def test_no_chain_of_revisions_repeats_or_loses_anything(seed, tmp_path):
    run = Run(seed, tmp_path)
    try:
        for _ in range(5):
            run.train(run.random.choice([1, 1, 4, 12]))  # Two revisions often fall into one round.
            if run.random.random() < 0.8:
                run.revise()
        run.train(60)
    finally:
        print(*run.log, sep="\n")
