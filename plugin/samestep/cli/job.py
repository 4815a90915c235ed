"""The job that a config, a checkpoint and the flags describe, and the loader that its framework's hook would build."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from samestep.cli.arguments import FRAMEWORKS
from samestep.cli.checkpoints import find_checkpoint
from samestep.config.build import build_loader
from samestep.config.model import MAX_CONFIG_BYTES, SECTION, Config, parse_config, read_document
from samestep.errors import ConfigError
from samestep.loader.loader import Loader
from samestep.runtime.topology import Topology

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


class Job:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.document = _read(Path(options.config))
        of_deepspeed = any(key in self.document for key in BATCH_KEYS)
        if of_deepspeed and SECTION not in self.document:
            raise ConfigError(
                f'{options.config} has no "{SECTION}" section, so DeepSpeed would train without samestep. Add one, or '
                "check its spelling."
            )
        self.config = parse_config(self.document.get(SECTION, self.document))
        self.checkpoint = None if options.checkpoint is None else find_checkpoint(options.checkpoint)
        self.saved = self.checkpoint.loader if self.checkpoint and self.checkpoint.state is not None else None
        self.framework: str | None = options.framework or (self.checkpoint.framework if self.checkpoint else None)
        """None for a bare section, which Megatron and Trainer both take."""
        if self.framework is None and of_deepspeed:
            self.framework = "trainer" if "auto" in map(self.document.get, BATCH_KEYS) else "deepspeed"
        self.defaults = self._defaults()

    @property
    def framework_name(self) -> str:
        return FRAMEWORKS[self.framework] if self.framework else "Megatron or Trainer"

    def setting(self, name: str) -> Any:
        """An option's value in the job: the config's, else the framework's, else the loader's default."""
        if self.framework == "trainer" and name == "repeat":
            return True
        own = getattr(self.config, name)
        return own if name in self.config.model_fields_set else self.defaults.get(name, own)

    @property
    def knows_seed(self) -> bool:
        return "seed" in self.config.model_fields_set or "seed" in self.defaults

    def loader(self, config: Config, ranks: int = 1, micro_batch_size: int = 1, grad_accum_steps: int = 1) -> Loader:
        """Rank 0's loader, at the checkpoint if there is one. It reads the lanes of all ranks itself."""
        with tqdm(bar_format="samestep: opening the data", leave=False, disable=None):
            loader = build_loader(
                config,
                None,
                micro_batch_size=micro_batch_size,
                grad_accum_steps=grad_accum_steps,
                topology=Topology.simulated(0, ranks),
                collate_fn=list,  # The script may have one of its own, so rows need not suit the default one.
                defaults=self.defaults,
            )
            assert isinstance(loader, Loader)
            loader.repeat |= self.setting("repeat")
            if self.checkpoint and self.saved:
                loader.load_state_dict(self.checkpoint.required_state())
        return loader

    def _defaults(self) -> dict[str, Any]:
        """What the hook passes to `build_loader`. What it takes from the job's arguments, a checkpoint has recorded."""
        if self.framework == "deepspeed":
            if self.options.seed is not None:
                raise ConfigError(
                    'DeepSpeed has no seed of its own, so --seed has no effect. Set "seed" in the section, or name the '
                    "job's framework with --framework."
                )
            return {"seed": 0, "drop_last": self.document.get("dataloader_drop_last", True)}
        order = self.saved.order if self.saved else {}
        defaults: dict[str, Any] = {"repeat": True}
        if (seed := order.get("seed") if self.options.seed is None else self.options.seed) is not None:
            defaults["seed"] = seed
        if self.framework != "megatron" and (order.get("shuffle"), order.get("lanes")) == (False, 1):
            defaults |= {"shuffle": False, "lanes": 1}  # Trainer's train_sampling_strategy="sequential".
        return defaults


def _read(path: Path) -> dict[str, Any]:
    try:
        return read_document(path)
    except ConfigError:
        # DeepSpeed reads its configs as Hjson, which allows comments. Nothing else does, so other files keep the error.
        with suppress(ImportError, OSError, ValueError, RecursionError):
            import hjson

            if path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
                document = hjson.loads(path.read_text(encoding="utf-8"), object_pairs_hook=_unique)
                if isinstance(document, dict) and SECTION in document and document.keys() & BATCH_KEYS:
                    return document
        raise


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("A key appears twice.")
    return result
