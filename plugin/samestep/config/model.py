"""The `"samestep"` section of a DeepSpeed config, which Megatron's `--samestep-config` and the CLI read too."""

import difflib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from samestep.checks import check_size
from samestep.config.source import Position, SourceConfig, TrainOn
from samestep.errors import ConfigError
from samestep.order.weights import SIZE, Mix, mix
from samestep.runtime.settings import LoaderOptions, PrepareOptions
from samestep.runtime.validation import Natural, Positive

SECTION = "samestep"
MAX_CONFIG_BYTES = 16 << 20


class Config(LoaderOptions, PrepareOptions):
    """The options of `Loader` and `prepare`. Only those that are set are passed on; batch sizes are the framework's."""

    data: Annotated[dict[str, SourceConfig], Field(min_length=1)] | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    train_on: TrainOn = "assistant"
    """For the script's own data, and for the sources that do not set it."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    start_position: Natural | None = None
    """Where the data starts when a checkpoint holds no data state."""
    afresh_at_step: Natural | None = None
    """The data starts afresh when the checkpoint of this step is loaded."""
    batch_size_schedule: dict[Position, Positive] | None = None
    """DeepSpeed: from each position on, the global batch size."""

    def mix(self, open_source: Callable[[SourceConfig], Any]) -> Mix:
        """The mix of `data`. Beside the weight "size", a source that has no weight gets that one too."""
        entries = self.data or {}
        usual = SIZE if any(map(_goes_by_size, entries.values())) else 1.0
        sources = {
            name: (open_source(entry), entry.weight if "weight" in entry.model_fields_set else usual)
            for name, entry in entries.items()
        }
        caps = {name: entry.max_passes for name, entry in entries.items() if entry.max_passes}
        return mix(sources, temperature=self.temperature, max_passes=caps)

    @classmethod
    def describe(cls, problem: Any) -> str:
        path = [str(part) for part in problem["loc"]]
        if path[0] == "data" and path[2:3] == ["weight"]:
            return (
                f"{'.'.join(path[:3])!r} must be a number that is not negative, such as 0.3 without quotes, or "
                '"size", or a schedule of those, such as {"0": 0.3, "1000000": 0.7, "5B tokens": 0.5}.'
            )
        if path[0] == "data" and path[2:3] == ["validation"]:
            return f'{".".join(path[:3])!r} must be a pattern, a list of files, or keys such as {{"split": "test"}}.'
        return super().describe(problem)


def has_section(document: Mapping[str, Any]) -> bool:
    """Whether a DeepSpeed config turns the plugin on. DeepSpeed would ignore a misspelt section, so that is refused."""
    if SECTION not in document:
        for name in map(str, document):
            if difflib.SequenceMatcher(None, name.lower(), SECTION).ratio() > 0.85 and name[0].isalpha():
                raise ConfigError(f"Unknown key {name!r} in the DeepSpeed config. Did you mean {SECTION!r}?")
    return SECTION in document


def parse_config(section: Any) -> Config:
    """Validate the content of a `"samestep"` section."""
    if isinstance(section, Config):
        return section
    check_size(section, "config", MAX_CONFIG_BYTES, ConfigError)
    if not isinstance(section, dict):
        raise ConfigError(f'The "{SECTION}" section must be an object such as {{}}, not a {type(section).__name__}.')
    config = Config.of(section, f'The "{SECTION}" section is not valid.')
    _check_weights(config.data or {})
    entries = list((config.data or {}).values())
    if len(entries) > 1 or any(entry.max_passes for entry in entries):
        config.mix(lambda entry: None)
    elif "temperature" in config.model_fields_set:
        raise ConfigError('"temperature" needs several sources in "data". Remove it, or pass it to samestep.mix().')
    return config


def read_document(path: str | Path) -> dict[str, Any]:
    """The content of a JSON config file."""
    try:
        with Path(path).open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        check_size(text, "config", MAX_CONFIG_BYTES, ConfigError)
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except ConfigError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {path} as a JSON config: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold a JSON object, but holds a {type(document).__name__}.")
    return document


def read_config(path: str | Path) -> Config:
    """The config in a JSON file, which holds a `"samestep"` section or is one."""
    document = read_document(path)
    return parse_config(document.get(SECTION, document))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise ValueError(f"the key {name!r} appears twice in one object. Remove or rename one.")
        result[name] = value
    return result


def _goes_by_size(source: SourceConfig) -> bool:
    return SIZE in (source.weight.values() if isinstance(source.weight, dict) else [source.weight])


def _check_weights(sources: dict[str, SourceConfig]) -> None:
    """The default weight of 1 suits weights such as 2 or 5. Beside shares or percentages it is a slip."""
    if any(map(_goes_by_size, sources.values())):
        return
    missing = [name for name, source in sources.items() if "weight" not in source.model_fields_set]
    given: list[Any] = [source.weight for name, source in sources.items() if name not in missing]
    highest = [max(weight.values(), default=0.0) if isinstance(weight, dict) else weight for weight in given]
    percentages = 50 <= sum(highest) <= 100 and sum(highest) + len(missing) != 100
    if missing and given and (0 < max(highest) < 1 or percentages):
        raise ConfigError(
            f'The source {missing[0]!r} has no "weight", while the weights of the others look like shares: they add up '
            f"to {sum(highest):g}. It would get the weight 1, and not the rest. Give every source a weight."
        )
