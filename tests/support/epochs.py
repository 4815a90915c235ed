"""Goes through a loader's epochs as a training script does, and fails if one of them ends early."""

from samestep import Loader


def across_epochs(loader, samples_before_pass=None):
    """The loader's batches, without end.

    `samples_before_pass(n)` is the position at which pass n begins, where the test can tell that by itself.
    """
    while True:
        before, count, length = loader.state_dict(), 0, None
        for batch in loader:
            count += 1
            if count == 1 and "batches_in_epoch" in before:
                length = _length(loader)
            if isinstance(loader, Loader) and count == loader.grad_accum_steps + 1:
                assert loader.fractional_epoch >= loader.epoch, "the epoch before ended ahead of its pass"
            yield batch
        assert not loader.repeat, "a loader that repeats has ended"
        assert loader.epoch > before["epoch"], f"the loop ended inside epoch {loader.epoch}"
        if length is not None:
            came = before["batches_in_epoch"] + count
            assert came == length, f"epoch {before['epoch']} ended after {came} of {length} batches"
        if samples_before_pass is not None:
            left = samples_before_pass(before["epoch"] + 1) - loader.position
            allowed = loader.global_batch_size - 1 if loader.drop_last else 0
            assert left <= allowed, f"epoch {before['epoch']} ended with {left} samples left"


def _length(loader):
    try:
        return len(loader)
    except TypeError:
        return None
