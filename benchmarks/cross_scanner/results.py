"""Results of the cross-scanner benchmark, and their tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from benchmarks.common.command_line import Table
from pipeline.core.detections import Detections
from pipeline.data.annotations.types import AnnotationSet
from pipeline.evaluation.bootstrap import Estimate
from pipeline.evaluation.detection import APSamples, compute_ap_samples

SINGLE_VIEW = "single view"
DEFAULT_VIEWS = "default"
NMS_BASELINE = "16 views, NMS"
WBF_BASELINE = "16 views, WBF"
AATS = "AATS"
ORACLE = "target labels"

# Below this difference in AP50 between the unadapted model and the oracle, the fraction closed is mostly noise.
_MIN_ORACLE_GAP = 5


@dataclass(frozen=True)
class MethodResult:
    """The result of one method and seed.

    Attributes:
        detections: The fused boxes of each test image.
        ms_per_image: Inference time, without fusion.
        adaptation_s: Adaptation time of one fold.
        acceptance_rate: Fraction of the folds in which the gate accepted the candidate.
    """

    detections: list[Detections]
    ms_per_image: float
    adaptation_s: float = 0
    acceptance_rate: float = 1


def merge_results(results: Sequence[MethodResult]) -> MethodResult:
    """Concatenate the detections, and average the other fields."""
    return MethodResult(
        detections=[detections for result in results for detections in result.detections],
        ms_per_image=fmean(result.ms_per_image for result in results),
        adaptation_s=fmean(result.adaptation_s for result in results),
        acceptance_rate=fmean(result.acceptance_rate for result in results),
    )


@dataclass(frozen=True)
class TransferResults:
    """All results on one transfer. `results_by_row` has one entry per seed for each table row."""

    annotations: AnnotationSet
    results_by_row: dict[str, list[MethodResult]]

    @cached_property
    def _ap_samples_by_row(self) -> dict[str, list[APSamples]]:
        return {
            row_name: [compute_ap_samples(self.annotations, result.detections) for result in results]
            for row_name, results in self.results_by_row.items()
        }

    def get_ap50_by_seed(self, row_name: str) -> list[float]:
        """Return the row's AP50 for each seed."""
        return [samples.ap50.value for samples in self._ap_samples_by_row[row_name]]

    def compute_mean_ap50(self, row_name: str) -> float:
        """Return the mean over seeds, or NaN if the row was not run."""
        return fmean(self.get_ap50_by_seed(row_name)) if row_name in self.results_by_row else np.nan

    def compute_mean_ap(self, row_name: str) -> float:
        """Return the mean over seeds, or NaN if the row was not run."""
        if row_name not in self.results_by_row:
            return np.nan
        return fmean(samples.ap.value for samples in self._ap_samples_by_row[row_name])

    def compute_ap50_gain(self, row_name: str, baseline_name: str) -> Estimate:
        """Return the paired gain of the row's median seed over the baseline's first seed."""
        seed_order = np.argsort(self.get_ap50_by_seed(row_name))
        median_samples = self._ap_samples_by_row[row_name][seed_order[len(seed_order) // 2]]
        return median_samples.compute_ap50_gain(self._ap_samples_by_row[baseline_name][0])

    def compute_gap_closed(self, views_name: str) -> float:
        """Return AATS's AP50 gain as a fraction of the oracle's, or NaN if the oracle's is too small."""
        unadapted_ap50 = self.compute_mean_ap50(views_name)
        oracle_gain = self.compute_mean_ap50(f"{ORACLE}, {views_name}") - unadapted_ap50
        aats_gain = self.compute_mean_ap50(f"{AATS}, {views_name}") - unadapted_ap50
        return aats_gain / oracle_gain if oracle_gain > _MIN_ORACLE_GAP else np.nan

    def build_table(self) -> Table:
        """Tabulate accuracy and cost, with one row for each method."""
        gain_title = f"AP50 gain over {SINGLE_VIEW}"
        table = [["method", "AP50", "range over seeds", "AP", gain_title, "accepted", "ms per image", "adaptation s"]]
        for row_name, results in self.results_by_row.items():
            ap50_by_seed = self.get_ap50_by_seed(row_name)
            mean_result = merge_results(results)
            table.append(
                [
                    row_name,
                    f"{self.compute_mean_ap50(row_name):.1f}",
                    f"{min(ap50_by_seed):.1f} to {max(ap50_by_seed):.1f}" if len(results) > 1 else "-",
                    f"{self.compute_mean_ap(row_name):.1f}",
                    str(self.compute_ap50_gain(row_name, SINGLE_VIEW)),
                    f"{mean_result.acceptance_rate:.0%}",
                    f"{mean_result.ms_per_image:.0f}",
                    f"{mean_result.adaptation_s:.0f}",
                ]
            )
        return table


def build_summary_table(results_by_transfer: Mapping[str, TransferResults]) -> Table:
    """Tabulate AP50 with one column for each transfer, then the default's gains and the gap that AATS closes."""
    transfers = results_by_transfer.values()
    table = [["method", *results_by_transfer, "mean", "mean AP"]]
    row_names = dict.fromkeys(row_name for transfer in transfers for row_name in transfer.results_by_row)
    for row_name in row_names:
        ap50_by_transfer = [transfer.compute_mean_ap50(row_name) for transfer in transfers]
        mean_ap = fmean(transfer.compute_mean_ap(row_name) for transfer in transfers)
        table.append([row_name, *_format_cells([*ap50_by_transfer, fmean(ap50_by_transfer), mean_ap], ".1f")])

    for baseline_name in (NMS_BASELINE, WBF_BASELINE):
        if all({baseline_name, DEFAULT_VIEWS} <= transfer.results_by_row.keys() for transfer in transfers):
            gains = [str(transfer.compute_ap50_gain(DEFAULT_VIEWS, baseline_name)) for transfer in transfers]
            table.append([f"gain of {DEFAULT_VIEWS} over {baseline_name}", *gains, "-", "-"])

    for views_name in (SINGLE_VIEW, DEFAULT_VIEWS):
        fractions = [transfer.compute_gap_closed(views_name) for transfer in transfers]
        table.append([f"gap closed, {views_name}", *_format_cells(fractions, ".0%"), "-", "-"])
    return table


def _format_cells(values: Iterable[float], format_spec: str) -> list[str]:
    return ["-" if np.isnan(value) else format(value, format_spec) for value in values]
