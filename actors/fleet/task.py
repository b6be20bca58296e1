"""The request that the coordinator sends to each site, and the site's response."""

from dataclasses import dataclass

from pipeline.fleet.summary import SiteSummary, TaskName
from pipeline.models.provenance import AdaptationConfig


@dataclass(frozen=True)
class SiteTask:
    """A command to run at each site.

    Attributes:
        name: The `sonofleet` command.
        adaptation_config: Required by `adapt`.
        worker_count: The number of training workers of `adapt`, or None for the default.
        cli_flags: The command-line flags that reproduce the two fields above on a dedicated cluster.
    """

    name: TaskName
    adaptation_config: AdaptationConfig | None = None
    worker_count: int | None = None
    cli_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class SiteResult:
    """How a task ended at one site.

    Attributes:
        site_name: The site's name in `fleet.yaml`.
        summary: What may leave the site.
        private_error_message: An error's full text, which may name files. Set only if the whole fleet runs on one
            machine.
    """

    site_name: str
    summary: SiteSummary
    private_error_message: str | None = None
