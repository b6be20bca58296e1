"""Sample a site's images for adaptation, through a reader actor."""

from collections.abc import Sequence

from actors.runtime.resources import require_node_at_site
from actors.screening.reader import start_reader_pool
from pipeline.core.records import FileResult
from pipeline.data.sources import InputFile, InputListing
from pipeline.training.adaptation.sampling import ImageSample, PlaneRecognizer, fill_samples


def sample_site_images(
    samples: Sequence[ImageSample],
    listing: InputListing,
    site_label: str | None,
    recognize_plane: PlaneRecognizer | None,
) -> None:
    """Run `fill_samples` with decoding in an actor, so that a file that crashes or hangs its decoder fails alone.

    Raises:
        ConfigError: This process is not on a node of the site.
    """
    require_node_at_site(site_label)
    with start_reader_pool(1, listing.source, site_label or "local") as readers:

        def open_file(file: InputFile) -> FileResult:
            file_result, _ = readers.run_with_reader(file, lambda reader: reader.open_file(file))
            return file_result

        fill_samples(samples, listing.files, open_file, readers.sample_panes, recognize_plane)
