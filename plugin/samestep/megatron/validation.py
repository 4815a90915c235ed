"""Has Megatron's evaluation go through each source's validation data once."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist

from samestep.errors import ConfigError
from samestep.loader.base import BaseLoader
from samestep.megatron.run import Run


class ValidationIterator:
    """The batches of one source after the other. Padding, and any batch after a source's last, has no labels."""

    def __init__(self, training: BaseLoader, convert: Callable[[Any], Any] | None, micro_batch_size: int) -> None:
        self._training, self._convert, self._micro_batch_size = training, convert, micro_batch_size
        self._batches: Iterator[Any] = iter(())
        self._pass: Iterator[Any] = iter(())
        self._loader: BaseLoader | None = None
        self.labels = 0.0
        """Those that this rank has handed out for the current source."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def count(self) -> dict[str, int] | None:
        """The samples of each source. Only the ranks that share their data with rank 0 count them."""
        if 0 not in (self._training.topology.members or [0]):
            return None
        counts = {}
        for name, loader in self._training.validation(self._micro_batch_size).items():
            with loader:
                counts[name] = loader.count()
        return counts

    def start(self, name: str) -> None:
        self._batches, self.labels = self._read(name), 0.0

    def stop(self) -> None:
        loader, self._loader = self._loader, None
        if loader:
            next(self._pass, None)  # Reaching the end lets the next source reuse the connections.
            loader.close()

    def _read(self, name: str) -> Iterator[Any]:
        loader = self._loader = self._training.validation(self._micro_batch_size)[name]
        loader.change_settings(balance=None)  # It would make the last micro-batches smaller instead of padding them.
        self._pass = iter(loader)
        for given in self._pass:
            batch = self._convert(given) if self._convert else given
            real = torch.tensor([source is not None for source in loader.sources], device="cpu")
            mask = batch.get("loss_mask") if isinstance(batch, Mapping) else None
            if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or len(mask) != len(real):
                raise ConfigError(
                    'Validation keeps padding out of the loss through the batch\'s "loss_mask", which needs a row for '
                    "each sample. Have the collate_fn give one, or return validation data from the provider."
                )
            masked = mask * real[:, None].to(mask.device)
            self.labels += float(masked.sum())
            yield {**batch, "loss_mask": masked}
        while True:
            yield {**batch, "loss_mask": torch.zeros_like(mask)}  # type: ignore[arg-type]


def evaluate_each_source(run: Run) -> None:
    """Wrap Megatron's `evaluate`. All ranks must call this, because all take part in an evaluation."""
    from megatron.training import training

    if not isinstance(training.evaluate, _Evaluating):
        training.evaluate = _Evaluating(training.evaluate)
    training.evaluate.run = run


class _Evaluating:
    run: Run

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __call__(self, forward_step: Any, data_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        given = data_iterator if isinstance(data_iterator, list) else [data_iterator]
        ours = [inner for each in given if isinstance(inner := getattr(each, "iterable", each), ValidationIterator)]
        # A rank without an iterator cannot tell the validation from the test.
        box = [ours[0].count() if ours else None]
        dist.broadcast_object_list(box, src=0)
        if (counts := box[0]) is None:
            return self._original(forward_step, data_iterator, *args, **kwargs)
        batch_size = self.run["eval_global_batch_size"] or self.run["global_batch_size"]
        results, labels, other = {}, [], None
        for name in filter(counts.get, counts):
            for each in ours:
                each.start(name)
            kwargs["eval_iters"] = -(-counts[name] // batch_size)
            results[name], other, timed_out = self._original(_checked(forward_step), data_iterator, *args, **kwargs)
            for each in ours:
                each.stop()
            if timed_out:
                return None, None, True
            labels.append(sum(each.labels for each in ours))
        # Several stages read the same batches, which multiplies every source's count alike.
        totals = torch.tensor(labels, dtype=torch.float64, device="cuda")
        dist.all_reduce(totals)
        shares = dict(zip(results, (totals / totals.sum().clamp(min=1)).tolist(), strict=True))
        # Before 0.20, the loss of a source without labels is NaN.
        results, losses = {name: each for name, each in results.items() if shares[name]}, {}
        for key in next(iter(results.values()), ()):
            losses[key] = sum(each[key] * shares[name] for name, each in results.items())
            losses |= {f"{name}/{key}": each[key] for name, each in results.items()}
        return losses, other, False


def _checked(forward_step: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron averages a loss that is reported as one number over the micro-batches, with the padded ones."""

    def step(*args: Any, **kwargs: Any) -> Any:
        def checked(*outputs: Any, **options: Any) -> Any:
            result = loss_func(*outputs, **options)
            if not options and not any(value.numel() == 2 for value in result[-1].values()):
                raise ConfigError(
                    "For the mean over a source's labels, the loss function must report a tensor of the summed loss "
                    "and the number of labels, as that of Megatron's pretrain_gpt.py does. This one reports only means."
                )
            return result

        output, loss_func = forward_step(*args, **kwargs)
        return output, loss_func and checked

    return step
