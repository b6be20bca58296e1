"""`sonofleet demo`: audit the exams of three synthetic sites, and compare the results with their ground truth."""

# Imports of Ray, torch, pyarrow and SciPy are deferred to the functions that need them, to keep --help fast.

import argparse
import datetime
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.common.arguments import parse_local_path
from jobs.common.entry_point import run_as_module
from jobs.common.terminal import ExitStatus, create_progress_bar, escape_text, print_table
from pipeline.core.errors import DataError
from pipeline.core.settings import ScreenSettings

if TYPE_CHECKING:
    import pyarrow as pa
    from tqdm import tqdm

    from actors.screening.pool import DetectorPool
    from pipeline.data.synthetic.demo_exams import DemoExam
    from pipeline.evaluation.detection import APMetrics
    from pipeline.models.artifact import Model
    from pipeline.results.exams import ExamStatus
    from pipeline.results.run import ScreeningRun
    from pipeline.screening.exam_protocol import AuditSettings
    from pipeline.screening.model_set import ModelSet

type _SiteMetrics = dict[str, "APMetrics"]
"""Accuracy at one site, by the keys of `_SETTINGS_BY_RUN`."""

# Each site is named after its simulated scanner.
_SITE_NAMES = ("grainy", "deep", "hazy")
_ADAPTATION_SITE = "hazy"
_FIGURE_SITE = "deep"
_TEST_IMAGE_COUNT = 30
_TEST_SEED = 0
_ADAPTATION_IMAGE_COUNT = 60
_ADAPTATION_SEED = 100
_SETTINGS_BY_RUN = {"single": ScreenSettings(views="single"), "t3a": ScreenSettings()}
_PRINTED_STATUSES: tuple["ExamStatus", ...] = ("complete", "incomplete", "review")


@dataclass(frozen=True)
class _Site:
    directory: Path
    exams: Sequence["DemoExam"]

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def results_directory(self) -> Path:
        """The results of `exams`."""
        return self.directory / "results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "--out", type=parse_local_path, default="sonofleet-demo", metavar="DIR", help="default: ./%(default)s"
    )
    parser.add_argument("--adapt", action="store_true", help=f"then adapt the model to the {_ADAPTATION_SITE} site")


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Generate the sites' data, screen it, compare the results with the ground truth, and write the reports."""
    from actors.runtime.cluster import connect_to_ray
    from pipeline.data.synthetic.demo_exams import plan_demo_exams
    from pipeline.models.registry import BUNDLED_DIRECTORY, open_model
    from pipeline.screening.model_selection import load_routed_models

    output_directory: Path = options.out
    output_directory.mkdir(parents=True, exist_ok=True)
    audit = _write_exam_protocol(output_directory / "exam-protocol.yaml")
    models = load_routed_models(audit.protocol)
    phantom_model = open_model(BUNDLED_DIRECTORY / "phantom")
    today = datetime.date.today()
    sites = [
        _Site(output_directory / name, plan_demo_exams(name, index, today)) for index, name in enumerate(_SITE_NAMES)
    ]
    print(
        f"Three synthetic sites, each with {len(sites[0].exams)} exams and {_TEST_IMAGE_COUNT} labelled four-chamber"
        " images.\nTheir simulated scanners are new to the detector, but not to the plane classifier.",
        flush=True,
    )

    with connect_to_ray(), ThreadPoolExecutor(len(sites)) as executor:
        # The images are rendered while the detectors start.
        written_sites = executor.map(_write_site_data, sites)
        with _start_pool(models) as pool:
            metrics_by_site = _evaluate_sites(pool, list(written_sites))
            _print_metrics("site", metrics_by_site)
            audited_exams = _audit_sites(pool, sites, audit)
        if options.adapt:
            site = sites[_SITE_NAMES.index(_ADAPTATION_SITE)]
            adapted_metrics = _evaluate_adaptation(phantom_model, models, site)
            _print_metrics(site.name, {"before": metrics_by_site[site.name], "after": adapted_metrics})

    _print_exam_counts(sites, audited_exams)
    _write_fusion_figure(phantom_model, output_directory / "t3a.png")
    _write_reports(sites)
    return ExitStatus.SUCCESS


def _start_pool(models: "ModelSet") -> AbstractContextManager["DetectorPool"]:
    from actors.screening.pool import start_detector_pool
    from actors.screening.supervisor import PoolConfig

    return start_detector_pool(models, PoolConfig())


def _write_exam_protocol(path: Path) -> "AuditSettings":
    from pipeline.data.synthetic.demo_exams import EXAM_PROTOCOL_YAML
    from pipeline.screening.exam_protocol import AuditSettings, load_exam_protocol

    path.write_text(EXAM_PROTOCOL_YAML, encoding="utf-8")
    return AuditSettings(load_exam_protocol(path))


def _write_site_data(site: _Site) -> _Site:
    from pipeline.data.synthetic.datasets import write_dataset
    from pipeline.data.synthetic.studies import write_studies

    write_dataset(site.directory / "scans", site.name, _TEST_IMAGE_COUNT, _TEST_SEED)
    write_studies(site.directory / "studies", (exam.study for exam in site.exams))
    return site


def _screen_directory(
    pool: "DetectorPool",
    input_directory: Path,
    results_directory: Path,
    settings: ScreenSettings,
    bar: "tqdm",
    audit: "AuditSettings | None" = None,
) -> "ScreeningRun":
    """Return the finalized run."""
    from actors.screening.runner import screen_with_pool
    from pipeline.results.run import open_run
    from pipeline.results.schema import RunConfig

    with open_run(input_directory, results_directory, RunConfig.from_models(pool.models, settings), audit) as run:
        bar.update(run.counts.unchanged)
        for result in screen_with_pool(run, pool):
            bar.update()
            if result.status == "failed":
                raise DataError(f"{result.source}: {result.reason}")
    return run


def _evaluate_sites(pool: "DetectorPool", sites: Sequence[_Site], run_prefix: str = "") -> dict[str, _SiteMetrics]:
    """Screen each site's `scans` with each of `_SETTINGS_BY_RUN`, and score the boxes. Keyed by site name."""
    from pipeline.data.annotations.loading import read_annotations
    from pipeline.evaluation.detection import evaluate_detections
    from pipeline.results.ground_truth import join_box_labels

    metrics_by_site: dict[str, _SiteMetrics] = {site.name: {} for site in sites}
    with create_progress_bar(len(sites) * len(_SETTINGS_BY_RUN) * _TEST_IMAGE_COUNT, "image") as bar:
        for site, (run_name, settings) in itertools.product(sites, _SETTINGS_BY_RUN.items()):
            dataset_directory = site.directory / "scans"
            results_directory = site.directory / f"{run_prefix}{run_name}"
            run = _screen_directory(pool, dataset_directory / "images", results_directory, settings, bar)
            inputs = join_box_labels(run.store, read_annotations(dataset_directory / "boxes.json"))
            metrics = evaluate_detections(inputs.annotations, inputs.detections, resample_count=0)
            metrics_by_site[site.name][run_name] = metrics.overall
    return metrics_by_site


def _audit_sites(pool: "DetectorPool", sites: Sequence[_Site], audit: "AuditSettings") -> list["pa.Table"]:
    """Screen each site's `studies`, and return its `exams` table."""
    file_count = sum(len(exam.study.files) for site in sites for exam in site.exams)
    with create_progress_bar(file_count, "file") as bar:
        return [
            _screen_directory(
                pool, site.directory / "studies", site.results_directory, ScreenSettings(), bar, audit
            ).exams
            for site in sites
        ]


def _print_exam_counts(sites: Sequence[_Site], audited_exams: Sequence["pa.Table"]) -> None:
    from pipeline.results.exams import count_exams_by_status

    rows = [["site", "exams", *_PRINTED_STATUSES, "truly incomplete", "missing planes right"]]
    for site, exams in zip(sites, audited_exams, strict=True):
        counts_by_status = count_exams_by_status(exams)
        missing_planes_by_study = {row["study"]: set(row["missing_planes"]) for row in exams.to_pylist()}
        correct_count = sum(missing_planes_by_study.get(exam.study.uid) == exam.missing_planes for exam in site.exams)
        incomplete_count = sum(bool(exam.missing_planes) for exam in site.exams)
        counts = (len(exams), *(counts_by_status[status] for status in _PRINTED_STATUSES), incomplete_count)
        rows.append([site.name, *map(str, counts), f"{correct_count} of {len(site.exams)}"])
    print()
    print_table(rows)
    print(flush=True)


def _evaluate_adaptation(parent: "Model", models: "ModelSet", site: _Site) -> _SiteMetrics:
    """Adapt `parent` to `site`, and evaluate the site with the result in place of the detector of `models`."""
    adapted_model = _adapt_model(parent, site.directory)
    graders = {plane: replace(grader, model=adapted_model) for plane, grader in models.graders.items()}
    with _start_pool(replace(models, graders=graders)) as pool:
        return _evaluate_sites(pool, [site], run_prefix="adapted-")[site.name]


def _adapt_model(parent: "Model", site_directory: Path) -> "Model":
    """Adapt `parent` on new, unlabeled images of the site. Returns the model that the gate selects."""
    from actors.training.adaptation import AdaptationRun, adapt_detector
    from jobs.common.training import print_gate_decision, show_training_progress
    from pipeline.data.sources import create_input_source
    from pipeline.data.synthetic.datasets import write_dataset
    from pipeline.training.adaptation.config import ADAPTATION_RECIPES

    site_name = site_directory.name
    print(f"Adapting to the {site_name} site on {_ADAPTATION_IMAGE_COUNT} other images, without labels", flush=True)
    dataset_directory = site_directory / "other-scans"
    write_dataset(dataset_directory, site_name, _ADAPTATION_IMAGE_COUNT, _ADAPTATION_SEED)
    listing = create_input_source(dataset_directory / "images").list_files()
    config = ADAPTATION_RECIPES["default"]
    run = AdaptationRun(listing, config, on_gate_decision=print_gate_decision, monitor_progress=show_training_progress)
    return adapt_detector(parent, run, site_directory / "model").selected_model


def _print_metrics(title: str, metrics_by_row: Mapping[str, _SiteMetrics]) -> None:
    rows = [[title, "AP50 single view", "AP50 T³A", "AP single view", "AP T³A"]]
    for name, metrics in metrics_by_row.items():
        estimates = (metrics["single"].ap50, metrics["t3a"].ap50, metrics["single"].ap, metrics["t3a"].ap)
        rows.append([name, *(f"{estimate.value:.1f}" for estimate in estimates)])
    print()
    print_table(rows)
    print(flush=True)


def _write_fusion_figure(model: "Model", path: Path) -> None:
    """Draw the views of one image, their heatmap and the fused boxes."""
    from pipeline.data.synthetic.datasets import generate_sample
    from pipeline.inference.predictor import Predictor
    from pipeline.inference.visualization import draw_fusion_figure

    image, _ = generate_sample(_FIGURE_SITE, _TEST_SEED, 0)
    (output,) = Predictor.from_model(model).detect_with_tta([image], "paper")
    draw_fusion_figure(image, output, model.manifest.class_names).save(path)
    print(escape_text(f"T³A fusion figure: {path}"))


def _write_reports(sites: Sequence[_Site]) -> None:
    from pipeline.results.report.site import write_site_report
    from pipeline.results.store import ResultStore

    for site in sites:
        index_path = write_site_report(ResultStore(site.results_directory), f"synthetic site “{site.name}”")
        print(escape_text(f"Exam report for {site.name}: {index_path}"))


if __name__ == "__main__":
    run_as_module("demo")
