"""The job that a config, a checkpoint and the flags describe, and the loader that its framework's hook would build."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from samestep.cli.checkpoints import find_checkpoint, loader_state
from samestep.config.build import build_loader
from samestep.config.model import MAX_CONFIG_BYTES, SECTION, Config, parse_config, read_document
from samestep.errors import ConfigError
from samestep.hooks.framework import Framework, Launch, frameworks
from samestep.hooks.resume import Checkpoint, resume
from samestep.loader.loader import Loader
from samestep.runtime.topology import Topology
from samestep.state.prepared import KIND


class Job:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        document = _read(Path(options.config))
        of_config = next((framework for framework in frameworks().values() if framework.claims(document)), None)
        if of_config and SECTION not in document:
            raise ConfigError(
                f'{options.config} has no "{SECTION}" section, so {of_config.title} would train without samestep. Add '
                "one, or check its spelling."
            )
        self.config = parse_config(document.get(SECTION, document))
        of_checkpoint, found = (None, None) if options.checkpoint is None else find_checkpoint(options.checkpoint)
        self.checkpoint = found
        self.starts_afresh = bool(found and found.is_at(self.config.afresh_at_step))
        state, self.steps_done = None, (found and found.step) or 0
        if found and found.state is not None and not (self.starts_afresh and found.state.get("kind") == KIND):
            state, self.steps_done = loader_state(found)
        self.saved = None if self.starts_afresh else state
        """The state that the data goes on from."""
        self.latest_batch_size = state.steps[-1][2] if state and state.steps else None
        self.framework = _named(options.framework) or of_checkpoint or of_config or _unknown()
        if options.seed is not None and not self.framework.has_seed:
            raise ConfigError(
                f'{self.framework.title} has no seed of its own, so --seed has no effect. Set "seed" in the section, '
                "or name the job's framework with --framework."
            )
        # What a hook takes from the job's arguments, a checkpoint has recorded.
        order = state.order if state else {}
        seed = order.get("seed") if options.seed is None else options.seed
        self.launch = Launch(document, seed, in_order=(order.get("shuffle"), order.get("lanes")) == (False, 1))
        self._defaults = self.framework.defaults(self.config, self.launch)

    def setting(self, name: str) -> Any:
        """An option's value in training."""
        own = getattr(self.config, name)
        chosen = own if name in self.config.model_fields_set else self._defaults.get(name, own)
        return self.framework.overrides.get(name, chosen)

    @property
    def seed(self) -> int | None:
        """None if it is the framework's, and neither the flags nor the checkpoint tell it."""
        known = "seed" in {*self.config.model_fields_set, *self._defaults} or not self.framework.has_seed
        return self.setting("seed") if known else None

    def require_seed(self) -> None:
        if self.seed is None:
            raise ConfigError(
                f'The config has no "seed", so the order depends on the seed that {self.framework.title} is given. '
                "Pass it as --seed, or pass a --checkpoint."
            )

    def require_data(self) -> None:
        if self.config.data is None:
            raise ConfigError('The config has no "data", and only the script can open its own. Name the files there.')

    def loader(
        self,
        config: Config,
        ranks: int = 1,
        micro_batch_size: int = 1,
        grad_accum_steps: int = 1,
        *,
        at: Checkpoint | None = None,
    ) -> Loader:
        """Rank 0's loader, `at` a checkpoint or at the job's own. It reads the lanes of all ranks itself."""
        with tqdm(bar_format="samestep: opening the data", leave=False, disable=None):
            loader = build_loader(
                config,
                None,
                micro_batch_size=micro_batch_size,
                grad_accum_steps=grad_accum_steps,
                topology=Topology.simulated(0, ranks),
                collate_fn=list,  # The script may have one of its own, so rows need not suit the default one.
                defaults=self._defaults,
            )
            assert isinstance(loader, Loader)
            loader.change_settings(**self.framework.overrides)
            if self.checkpoint and (self.saved or self.starts_afresh):
                resume(loader, at or self.checkpoint, None, config.afresh_at_step)
        return loader


def _named(name: str | None) -> Framework | None:
    framework = None if name is None else frameworks()[name]
    if framework and not framework.builds_loader:
        raise ConfigError(f"Under {framework.title} the script builds the loader itself. Leave --framework out.")
    return framework


def _unknown() -> Framework:
    """For a bare section: the usual defaults, under the names of the frameworks that take one."""
    titles = sorted(framework.title for framework in frameworks().values() if framework.takes_bare_section)
    return Framework(" or ".join(titles))


def _read(path: Path) -> dict[str, Any]:
    try:
        return read_document(path)
    except ConfigError:
        # A file that is no framework's own config keeps the error of the JSON reader.
        for framework in frameworks().values():
            with suppress(ImportError, OSError, ValueError, RecursionError):
                if path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
                    document = framework.parse_document(path.read_text(encoding="utf-8"))
                    if isinstance(document, dict) and SECTION in document and framework.claims(document):
                        return document
        raise
