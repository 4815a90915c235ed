"""The description of a framework, which its hook and the command line both go by.

`samestep run` loads every description before the script starts, so a description must not import its framework,
torch or NumPy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from samestep.errors import ConfigError
from samestep.hooks.resume import Checkpoint
from samestep.registry import installed

if TYPE_CHECKING:
    from samestep.config.model import Config

GROUP = "samestep.frameworks"


class BatchSizes(NamedTuple):
    """global = micro x accumulation x ranks. None stands for a size that is not known."""

    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    grad_accum_steps: int | None = None


@dataclass(frozen=True)
class Launch:
    """What a job is told outside the `"samestep"` section."""

    document: Mapping[str, Any] = field(default_factory=dict)
    """The whole config file."""
    seed: int | None = None
    in_order: bool = False
    """True if the framework is told not to shuffle."""


@dataclass(frozen=True)
class Framework:
    """An entry point of the group `samestep.frameworks` names an instance. Override what differs."""

    title: str
    priority: int = 0
    """Higher is asked first. A framework whose checkpoints or configs contain another's needs the higher one."""
    state_files: tuple[str, ...] = ()
    """Names of files that may be given in place of their checkpoint's folder."""
    checkpoint_suffix: str | None = None
    """Set if a checkpoint is one file. `find_checkpoints` then gets such a file too, in place of a folder."""
    builds_loader: bool = True
    """False if the script always builds the loader. Only `find_checkpoints` counts then."""
    has_seed: bool = True
    takes_bare_section: bool = False
    """True if the job may be given a file that holds nothing but the section."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `loader.change_settings` that hold in training, whatever the config says."""
    patches: Mapping[str, str] = field(default_factory=dict)
    """For `samestep run`: by a module's name, the "module:function" that gets it and the `Switch` after its import."""

    def find_checkpoints(self, folder: Path, /) -> list[Checkpoint]:
        """The checkpoint in `folder`, or the latest below it, once per loader. Empty if it is not this framework's."""
        return []

    def parse_document(self, text: str) -> Any:
        """The content of a config file that is not JSON, if the framework reads such files. May raise `ValueError`."""

    def claims(self, document: Mapping[str, Any]) -> bool:
        """Whether a config file's keys show that it is for this framework."""
        return False

    def check(self, config: "Config", launch: Launch) -> None:
        """Refuse a config that the framework cannot follow."""
        if config.batch_size_schedule:
            raise ConfigError(f'"batch_size_schedule" is for DeepSpeed, and {self.title} refuses it. Remove it.')

    def defaults(self, config: "Config", launch: Launch) -> dict[str, Any]:
        """The `defaults` of `build_loader`: the settings that apply unless the config has them."""
        seed = {} if launch.seed is None else {"seed": launch.seed}
        return {"repeat": True, **seed, **({"shuffle": False, "lanes": 1} if launch.in_order else {})}

    def batch_sizes(self, document: Mapping[str, Any], given: BatchSizes) -> BatchSizes:
        """`given`, completed by what the framework reads from its config file."""
        return given


@cache
def frameworks() -> dict[str, Framework]:
    """The installed frameworks by their entry points' names, in the order in which they are asked."""
    found = {name: framework for framework, name, _ in installed(GROUP, Framework)}
    return dict(sorted(found.items(), key=lambda item: (-item[1].priority, item[0])))
