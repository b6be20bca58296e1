"""Compare a listing with the stored results, to find the files that need screening.

Signatures decide for most files, without opening them. A file with a new signature is hashed only if a stored result
of the same size could be its own.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.class_names import is_same_anatomy
from pipeline.core.errors import DataError, InputError
from pipeline.data.decoders.file_types import get_file_type_by_suffix
from pipeline.data.reader import compute_file_digest
from pipeline.data.sources import InputFile, InputListing, InputSource
from pipeline.results.catalog import ResultCatalog, StoredResult
from pipeline.results.schema import FRAME_INDEX_BESIDE_RESULT, IS_SCREENED, RunConfig
from pipeline.results.store import ResultWriter
from pipeline.storage.paths import is_local

logger = logging.getLogger(__name__)

_HASH_THREAD_COUNT = 8
_HASH_BATCH_SIZE = 1000


@dataclass(frozen=True)
class RunPlan:
    """What a run has to do.

    Attributes:
        catalog: Holds the results that were recognized under a new signature or path, as unsaved changes.
        pending_files: The listed files that have no up-to-date result.
        unlisted_error_sources: Skipped or failed files that have left the input.
        has_relabeled_results: Whether a stored result was recognized under a new signature or path.
    """

    catalog: ResultCatalog
    pending_files: list[InputFile]
    unlisted_error_sources: list[str]
    has_relabeled_results: bool


def reject_incompatible_models(store: ResultWriter, config: RunConfig) -> None:
    """Raise `DataError` if a run of `config` would replace the stored verdicts with unrelated ones."""
    stored_configs = list(_read_configs(store, store.get_index().filter(IS_SCREENED), config).values())
    if any(stored.is_routed for stored in stored_configs):
        if config.is_routed:
            return
        raise DataError(
            f"{store.directory} holds exam audits, which one model's verdicts would replace; omit --model, or choose"
            " another --out",
            public_message="the results are exam audits; omit the site's model, or choose another output directory",
        )
    class_lists = [row_config.classes for row_config in config.list_configs() if row_config.classes]
    if stored_configs and not any(
        is_same_anatomy(stored.classes, classes) for stored in stored_configs for classes in class_lists
    ):
        detected_names = "; ".join(", ".join(classes) for classes in class_lists) or "nothing"
        raise DataError(
            f"{store.directory} holds results for another anatomy ({', '.join(stored_configs[0].classes)}), and this"
            f" run detects {detected_names}; choose another --out",
            public_message="the results are from a model of another anatomy; choose another output directory",
        )


def plan_run(store: ResultWriter, config: RunConfig, listing: InputListing, input_id: str) -> RunPlan:
    """Match the listed files to stored results.

    Raises:
        DataError: If a file has the name of a different file from another input directory.
        StorageError: If the input as a whole is unavailable.
    """
    plane_index = store.get_index()
    configs = _read_configs(store, plane_index, config)
    is_current = _select_current_results(plane_index, configs, config)
    index = plane_index.filter(pc.field("best") | ~IS_SCREENED)
    is_same_input = pc.field("input") == input_id
    is_up_to_date = _select_up_to_date_rows(index, is_current, configs, config)
    changed_files = _find_changed_files(listing.files, index.filter(is_same_input & is_up_to_date))

    # If the input is a single file, the listing says nothing about the other files of its directory.
    is_unlisted = is_same_input & pc.scalar(listing.is_directory)
    is_unlisted &= ~_is_in("source", [file.source for file in listing.files])
    unlisted_rows = index.filter(is_unlisted)
    catalog = ResultCatalog(store, config, input_id, index)
    results = catalog.load_rows(_select_affected_rows(index, unlisted_rows, changed_files), is_current)
    result_sources = pa.array([result.source for result in results], pa.string())
    for result, is_missing in zip(results, pc.is_in(result_sources, unlisted_rows["source"]).to_pylist(), strict=True):
        result.is_detached = is_missing or result.source != result.path

    readable_files = [file for file in changed_files if file.error is None]
    digests = _compute_digests(readable_files, results, listing.source, catalog)
    _detach_overwritten_results(readable_files, digests, catalog, store, input_id)
    recognized_names = _attach_results(readable_files, digests, results, catalog)
    return RunPlan(
        catalog,
        pending_files=[file for file in changed_files if file.name not in recognized_names],
        unlisted_error_sources=unlisted_rows.filter(~IS_SCREENED)["source"].to_pylist(),
        has_relabeled_results=bool(recognized_names),
    )


def _read_configs(store: ResultWriter, rows: pa.Table, run_config: RunConfig) -> dict[str, RunConfig]:
    """A config that is missing or damaged is omitted, so its rows are outdated."""
    run_configs = {config.id: config for config in run_config.list_configs()}
    configs = {}
    for config_id in rows["setup"].unique().to_pylist():
        try:
            configs[config_id] = run_configs.get(config_id) or store.read_config(config_id)
        except DataError:
            logger.warning("cannot read setup %s", config_id, exc_info=True)
    return configs


def _is_in(column: str, values: Iterable[str]) -> pc.Expression:
    return pc.field(column).isin(pa.array(values, pa.string()))


def _get_size(signature: str) -> str:
    """Every source's signature starts with the size in bytes."""
    return signature.partition(":")[0]


def _select_current_results(
    plane_index: pa.Table, configs: Mapping[str, RunConfig], config: RunConfig
) -> pc.Expression:
    """Select the results that screening would not change. In a clip, the config of every plane must be current."""
    current_config_ids = [
        config_id for config_id, stored in configs.items() if any(map(stored.is_equivalent, config.list_configs()))
    ]
    has_current_config = _is_in("setup", current_config_ids)
    outdated_sources = plane_index.filter(IS_SCREENED & ~pc.field("best") & ~has_current_config)["source"]
    is_complete = IS_SCREENED & pc.field("error_code").is_null()
    return is_complete & has_current_config & ~_is_in("source", outdated_sources.to_pylist())


def _select_up_to_date_rows(
    index: pa.Table, is_current: pc.Expression, configs: Mapping[str, RunConfig], config: RunConfig
) -> pc.Expression:
    """Select the rows that need no work while their signature is unchanged. A failure is always retried."""
    # An error beside a result is the newer of the two, and so decides.
    is_current_result = is_current & ~_is_in("source", _get_sources_with_result_and_error(index))

    # Whether a file is skipped depends on the decoders, and not on the model or the settings.
    version = config.algorithm_version
    same_algorithm_ids = [config_id for config_id, stored in configs.items() if stored.algorithm_version == version]
    is_skipped = pc.field("status") == "skipped"
    # Format version 1, which stored no codes, skipped some file types that are now decoded.
    uncoded_sources = index.filter(is_skipped & pc.field("error_code").is_null())["source"].to_pylist()
    decodable_sources = [source for source in uncoded_sources if get_file_type_by_suffix(InputFile(source).suffix)]
    is_current_skip = is_skipped & _is_in("setup", same_algorithm_ids) & ~_is_in("source", decodable_sources)
    return is_current_result | is_current_skip


def _get_sources_with_result_and_error(index: pa.Table) -> list[str]:
    return list(index.filter(pc.field("frame") == FRAME_INDEX_BESIDE_RESULT)["source"].to_pylist())


def _find_changed_files(files: Sequence[InputFile], up_to_date_rows: pa.Table) -> list[InputFile]:
    signatures = dict(zip(up_to_date_rows["source"].to_pylist(), up_to_date_rows["stamp"].to_pylist(), strict=True))
    return [file for file in files if signatures.get(file.source) != file.signature]


def _select_affected_rows(
    index: pa.Table, unlisted_rows: pa.Table, changed_files: Sequence[InputFile]
) -> pc.Expression:
    """Select the rows at the paths of `changed_files`, and those of missing files that they could be renamed from."""
    changed_sources = [file.source for file in changed_files]
    changed_sizes = pa.array({_get_size(file.signature) for file in changed_files}, pa.string())
    unlisted_sizes = pc.list_element(pc.split_pattern(unlisted_rows["stamp"], ":"), 0)
    possibly_renamed_sources = unlisted_rows["source"].filter(pc.is_in(unlisted_sizes, changed_sizes)).to_pylist()
    # A result and its error are always saved together, so neither is loaded alone.
    sources = [*changed_sources, *possibly_renamed_sources, *_get_sources_with_result_and_error(index)]
    return _is_in("source", sources) | _is_in("path", changed_sources)


def _compute_digests(
    files: Sequence[InputFile], results: Sequence[StoredResult], source: InputSource, catalog: ResultCatalog
) -> dict[str, str | None]:
    """Return, by name, the digest of each file that could have the content of a result. None if it is unreadable."""
    sizes = {_get_size(result.signature) for result in results}
    signatures = {result.signature for result in results}
    sizes_at_paths = {(result.path, _get_size(result.signature)) for result in results}

    def could_match_result(file: InputFile) -> bool:
        size = _get_size(file.signature)
        if not source.is_remote:
            return size in sizes
        # Uncompressed scans often have equal sizes, and new ones must not all be downloaded twice.
        return file.signature in signatures or (file.source, size) in sizes_at_paths

    digests: dict[str, str | None] = {}
    files_to_hash = []
    for file in files:
        occupant = catalog.get_result(file.source)
        if occupant and occupant.signature == file.signature:
            digests[file.name] = occupant.digest
        elif could_match_result(file):
            files_to_hash.append(file)
    with ThreadPoolExecutor(_HASH_THREAD_COUNT) as executor:
        # In batches, since `map` creates all of its futures at once.
        for batch in batched(files_to_hash, _HASH_BATCH_SIZE):
            batch_digests = executor.map(partial(_hash_file, source), batch)
            digests.update(zip((file.name for file in batch), batch_digests, strict=True))
    return digests


def _hash_file(source: InputSource, file: InputFile) -> str | None:
    try:
        with source.open_file(file) as path:
            return compute_file_digest(path)
    except InputError:
        # The file is pending, so a reader reports the cause.
        return None


def _detach_overwritten_results(
    files: Sequence[InputFile],
    digests: Mapping[str, str | None],
    catalog: ResultCatalog,
    store: ResultWriter,
    input_id: str,
) -> None:
    """Detach each result whose path now holds other content, unless it belongs to another input that still exists."""
    other_input_ids = set()
    for file in files:
        occupant = catalog.get_result(file.source)
        # A file that was not hashed differs in size.
        if occupant and digests.get(file.name, "") not in (None, occupant.digest):
            occupant.is_detached = True
            other_input_ids.add(occupant.input_id)
    for other_input_id in other_input_ids - {input_id}:
        location = store.read_input_location(other_input_id)
        has_moved = location is not None and is_local(location) and not os.path.exists(location)  # noqa: PTH110
        if not has_moved:
            raise DataError(
                f"{store.directory} holds results from another input directory, for different files with"
                " the same names; choose another --out, or screen a directory that contains both inputs",
                public_message="the results are from another input, for different files with the same names",
            )


def _attach_results(
    files: Sequence[InputFile],
    digests: Mapping[str, str | None],
    results: Sequence[StoredResult],
    catalog: ResultCatalog,
) -> set[str]:
    """Attach each result to the file that has its content, and return the names of those that need no screening."""
    stored_positions = {result.digest: position for position, result in enumerate(results)}
    known_files = [(file, digests.get(file.name) or "") for file in files if digests.get(file.name) in stored_positions]
    # In stored order, so that each part is read as few times as possible.
    known_files.sort(key=lambda pair: stored_positions[pair[1]])
    recognized_names = set()
    for file, digest in known_files:
        result = catalog.find_result_by_content(digest, file.source)
        if result:
            catalog.attach_result(result, file)
            if result.is_current:
                recognized_names.add(file.name)
    return recognized_names
