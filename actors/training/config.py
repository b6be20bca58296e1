"""The placement settings of a training run. Importing this module loads neither Ray nor torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerConfig:
    """The number of Ray Train workers, and the nodes that they may use."""

    worker_count: int | None = None
    """By default, one per GPU, or one if there is no GPU."""
    site_label: str | None = None
    """Only nodes labeled `site=site_label` are used. None on a cluster without site labels."""
    has_shared_storage: bool = False
    """Whether all of the site's nodes can read the checkpoint directory and the images. If not, the current node is
    used whenever it has a free CPU."""
