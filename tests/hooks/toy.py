"""A whole framework package: the description, and a training loop that goes by it."""

import json
from itertools import islice

from samestep.hooks.framework import Framework, Launch
from samestep.hooks.resume import Checkpoint, resume


class Toy(Framework):
    def find_checkpoints(self, folder):
        if not (folder / "toy.json").exists():
            return []
        saved = json.loads((folder / "toy.json").read_text())
        return [Checkpoint(folder, saved.get("data"), saved["step"])]

    def claims(self, document):
        return "toy_batch" in document

    def batch_sizes(self, document, given):
        return given._replace(global_batch_size=given.global_batch_size or document.get("toy_batch"))

    def defaults(self, config, launch):
        return {"seed": 99, "repeat": True}


FRAMEWORK = Toy("Toy", has_seed=False)


def train(document, folder, until):
    """The numbers in each step. It goes on from the checkpoint in `folder`, if there is one, and saves there."""
    from samestep import Topology
    from samestep.config.build import build_loader
    from samestep.config.model import parse_config

    config, launch, step = parse_config(document["samestep"]), Launch(document), 0
    FRAMEWORK.check(config, launch)
    sizes = {"micro_batch_size": document["toy_batch"], "grad_accum_steps": 1, "topology": Topology.of()}
    loader = build_loader(config, None, defaults=FRAMEWORK.defaults(config, launch), **sizes)
    for checkpoint in FRAMEWORK.find_checkpoints(folder):
        resume(loader, checkpoint, config.start_position, config.afresh_at_step)
        step = checkpoint.step
    with loader:
        steps = [batch["number"].tolist() for batch in islice(loader, until - step)]
        (folder / "toy.json").write_text(json.dumps({"step": until, "data": loader.state_dict()}))
    return steps
