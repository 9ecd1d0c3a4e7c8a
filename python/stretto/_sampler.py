"""Deals each epoch's samples to the ranks."""

from collections.abc import Iterator, Sized

from _stretto import _native

from ._errors import UsageError
from ._world import World, join


class Sampler:
    """A DataLoader's `batch_sampler`. Each step holds the same samples on any number of ranks.

    It has the order of DistributedSampler, but does not pad: an epoch has each sample once. So
    unless `drop_last` is set, a rank may lack an epoch's last step. Call `engine.finish()` then.
    """

    def __init__(
        self,
        samples: int | Sized,
        global_batch: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        world: World | None = None,
    ) -> None:
        world = world or join()
        count = samples if isinstance(samples, int) else len(samples)
        if global_batch < 1 or min(count, seed) < 0:
            raise UsageError(
                f"a sampler takes 0 or more samples, a global_batch of 1 or more and a seed of 0 "
                f"or more, not {count}, {global_batch} and {seed}"
            )
        self._settings = world.rank, world.size, count, global_batch, shuffle, seed
        self._count = count
        self._global_batch = global_batch
        self._drop_last = drop_last
        self.set_epoch(0)

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def steps_per_epoch(self) -> int:
        """The same on every rank."""
        return self._steps_in(self._count)

    def set_epoch(self, epoch: int, samples_done: int = 0) -> None:
        """From now on it gives this epoch, but for the samples that the ranks have done."""
        if epoch < 0 or not 0 <= samples_done <= self._count:
            raise UsageError(
                f"{self._count} samples have no sample {samples_done} of epoch {epoch}"
            )
        self._epoch = epoch
        self._done = samples_done

    def set_step(self, steps_done: int) -> None:
        """From now on it gives the rest of the epoch that follows so many steps."""
        if self.steps_per_epoch == 0:
            raise UsageError(f"{self._count} samples make no step of {self._global_batch}")
        epoch, steps = divmod(steps_done, self.steps_per_epoch)
        self.set_epoch(epoch, steps * self._global_batch)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches())

    def __len__(self) -> int:
        return len(self._batches())

    def _batches(self) -> list[list[int]]:
        batches = _native.batches(*self._settings, self._epoch, self._done)
        return batches[: self._steps_in(self._count - self._done)]

    def _steps_in(self, samples: int) -> int:
        full, rest = divmod(samples, self._global_batch)
        return full + (rest > 0 and not self._drop_last)
