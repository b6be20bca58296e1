"""Stateless sampling of each training step's images and random generators."""

from dataclasses import dataclass

import numpy as np

_MAX_TORCH_SEED = 2**62


@dataclass(frozen=True)
class StepSampler:
    """Derives every random choice from the seed, the step and the rank, so a resumed run needs only its step."""

    seed: int
    batch_size: int
    """Images per step, over all workers."""
    image_count: int
    rank: int = 0
    world_size: int = 1

    def get_batch_indices(self, step: int) -> list[int]:
        """Return this worker's shard of the step's batch. Each epoch is a new permutation of all images."""
        positions = range(step * self.batch_size, (step + 1) * self.batch_size)
        permutations: dict[int, np.ndarray] = {}
        indices = []
        for position in positions[self.rank :: self.world_size]:
            epoch, offset = divmod(position, self.image_count)
            if epoch not in permutations:
                permutations[epoch] = np.random.default_rng([self.seed, epoch]).permutation(self.image_count)
            indices.append(int(permutations[epoch][offset]))
        return indices

    def create_rng(self, step: int) -> np.random.Generator:
        """Create this worker's augmentation generator for the step."""
        return np.random.default_rng([self.seed, step, 1 + self.rank])

    def get_torch_seed(self, step: int) -> int:
        """Return this worker's seed for torch's global generator, independent of the stream of `create_rng`."""
        (child_rng,) = self.create_rng(step).spawn(1)
        return int(child_rng.integers(_MAX_TORCH_SEED))
