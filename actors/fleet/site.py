"""The site actor: it runs on one of a site's nodes, does all work on the site's data, and returns a summary."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from actors.fleet.adaptation_summary import summarize_adaptation, summarize_routed_adaptations
from actors.fleet.cluster_checks import check_site_detectors, check_site_nodes
from actors.fleet.task import SiteResult, SiteTask
from actors.screening.metrics import SiteMetrics
from actors.screening.runner import screen_with_actors
from actors.training.adaptation import AdaptationRun, adapt_detector, adapt_routed_models
from actors.training.config import WorkerConfig
from pipeline.core.errors import ConfigError, SonofleetError
from pipeline.data.sources import create_input_source
from pipeline.fleet.config import SiteConfig
from pipeline.fleet.exam_counts import ExamCounts
from pipeline.fleet.health_checks import check_site
from pipeline.fleet.summary import SiteSummary
from pipeline.results.drift import DRIFT_COLUMNS, DriftAlert, detect_drift
from pipeline.results.report.site import has_report, write_site_report
from pipeline.results.run import open_run
from pipeline.results.schema import RunConfig
from pipeline.results.store import ResultStore
from pipeline.storage.site_log import configure_logging, save_error_at_site

logger = logging.getLogger(__name__)


class SiteActor:
    """Runs one site's task. No exception leaves it, since Ray would send the exception's text to the head node.

    Args:
        site_name: The site's name in `fleet.yaml`.
        site: The site's settings.
        site_label: The value of the `site` label that selects the site's nodes, or None if every node is the site's.
        single_machine: Whether the coordinator runs on this machine, and so may see an error's full text.
    """

    def __init__(self, site_name: str, site: SiteConfig, site_label: str | None, *, single_machine: bool) -> None:
        configure_logging()
        self._site_name = site_name
        self._site = site
        self._site_label = site_label
        self._single_machine = single_machine

    def __repr__(self) -> str:
        return f"site {self._site_name}"

    def run_task(self, task: SiteTask) -> SiteResult:
        """Run `task`. An error is reported in the result's summary."""
        start_time = time.monotonic()
        private_error_message = None
        try:
            summary = self._dispatch_task(task)
        except Exception as error:
            summary = self._summarize_error(error)
            if self._single_machine:
                private_error_message = str(error)
        duration_s = round(time.monotonic() - start_time, 1)
        return SiteResult(self._site_name, summary.model_copy(update={"duration_s": duration_s}), private_error_message)

    def _dispatch_task(self, task: SiteTask) -> SiteSummary:
        match task.name:
            case "screen":
                return self._screen_input()
            case "adapt":
                return self._adapt_models(task)
            case "doctor":
                return self._run_health_checks()

    def _summarize_error(self, error: Exception) -> SiteSummary:
        """Keep the error's full text at the site, and return the public part."""
        is_public = isinstance(error, SonofleetError) and error.is_public
        if is_public or self._single_machine:
            logger.warning("the task at site %s failed", self._site_name, exc_info=error)
            return SiteSummary.from_error(error)
        results_directory = None
        with suppress(ConfigError):
            results_directory = self._site.resolve_location(self._site.output_address)
        return SiteSummary.from_error(error, log_hint=save_error_at_site(error, results_directory))

    def _screen_input(self) -> SiteSummary:
        site = self._site
        metrics = SiteMetrics(self._site_name)
        audit = site.load_audit_settings()
        models = site.load_models(audit)
        config = RunConfig.from_models(models, site.settings)
        input_location = site.resolve_location(site.input_address)
        output_directory = site.resolve_location(site.output_address)
        with open_run(input_location, output_directory, config, audit) as run:
            file_results = screen_with_actors(
                run,
                models,
                resources=site.resources,
                site_label=self._site_label,
                site_name=self._site_name,
                metrics=metrics,
            )
            # Iterating drives the run, which stores each result before yielding it.
            for _ in file_results:
                pass

        exam_counts = None
        if site.is_routed:
            exam_counts = ExamCounts.from_exams(run.exams, run.updated_studies)
            metrics.record_exams(exam_counts)
        drift_alerts = _detect_and_record_drift(run.store, [plane for plane in models.graders if plane], metrics)
        if site.write_report and (run.changes_results or not has_report(run.store)):
            write_site_report(
                run.store,
                self._site_name,
                input_location=run.source.directory,
                adapt_command=f"sonofleet adapt --fleet fleet.yaml --site {self._site_name}",
            )
        return SiteSummary.from_run(run.counts, config, drift_alerts, exam_counts)

    def _adapt_models(self, task: SiteTask) -> SiteSummary:
        site = self._site
        store = site.open_model_store()
        if task.adaptation_config is None or store is None:
            raise ConfigError("adapt requires an adaptation config, and `models` in the site's settings")
        models = site.load_models(site.load_audit_settings())
        store.validate_writable()
        source = create_input_source(site.resolve_location(site.input_address))
        listing = source.list_files(exclude=site.resolve_location(site.output_address))
        validation_location = site.resolve_location(site.validation_address) if site.validation_address else None
        checkpoint_parent = Path(site.checkpoint_directory) if site.checkpoint_directory else None
        worker_config = WorkerConfig(
            task.worker_count, self._site_label, has_shared_storage=checkpoint_parent is not None
        )
        run = AdaptationRun(listing, task.adaptation_config, worker_config, validation_location, checkpoint_parent)
        if site.is_routed:
            return summarize_routed_adaptations(adapt_routed_models(models, run, store), models)

        [grader] = models.graders.values()
        result = adapt_detector(grader.model, run, store, classifier=models.classifier, protocol=grader.protocol)
        return summarize_adaptation(result)

    def _run_health_checks(self) -> SiteSummary:
        checks = (*check_site(self._site), *check_site_nodes(self._site_label, self._site.resources))
        if not any(check.has_failed for check in checks):
            checks = (*checks, check_site_detectors(self._site, self._site_name, self._site_label))
        return SiteSummary(state="done", checks=checks)


def _detect_and_record_drift(store: ResultStore, planes: list[str], metrics: SiteMetrics) -> list[DriftAlert]:
    """Return the site's drift alerts, and set the drift gauges of every scanner and each of `planes`."""
    images = store.read_table("images", DRIFT_COLUMNS)
    alerts = detect_drift(images)
    metrics.record_drift(images["scanner"].unique().drop_null().to_pylist(), planes, alerts)
    return alerts
