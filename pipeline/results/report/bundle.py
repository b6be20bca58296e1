"""The files of a report, written so that an open page never loads a mix of two versions."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2

from pipeline.storage.paths import Location, list_names, read_bytes, remove_file, translate_io_errors, write_bytes

DATA_SUBDIRECTORY = "data"
THUMBNAIL_SUBDIRECTORY = "pictures"

_ASSET_DIRECTORY = Path(__file__).parent / "assets"
_WRITE_ACTION = "write the report to"
_TEMPLATE_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_ASSET_DIRECTORY),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def get_index_path(parent_directory: Location) -> Location:
    """Return the path of the report page of a results directory or a fleet's summary directory."""
    return parent_directory / "report" / "index.html"


class ReportBundle:
    """Writes `report/` in `parent_directory`.

    Every file but `index.html` is content-addressed, so an existing one is never rewritten. `index.html` is replaced
    last, and then the files that the new version does not use are deleted. URLs are relative to `index.html`.
    """

    def __init__(self, parent_directory: Location) -> None:
        self._index_path = get_index_path(parent_directory)
        self._directory = self._index_path.parent
        self._used_urls: set[str] = set()
        self._existing_urls: set[str] = set()
        with translate_io_errors(self._directory, _WRITE_ACTION):
            for subdirectory in (DATA_SUBDIRECTORY, THUMBNAIL_SUBDIRECTORY):
                names = list_names(self._directory / subdirectory)
                self._existing_urls.update(f"{subdirectory}/{name}" for name in names)

    def has_file(self, url: str) -> bool:
        """Whether this or an earlier version of the report has written `url`."""
        return url in self._existing_urls

    def read_file(self, url: str) -> bytes:
        """Read a file for which `has_file` is true."""
        with translate_io_errors(self._directory, "read the report"):
            return read_bytes(self._directory / url)

    def add_file(self, url: str, content: bytes) -> None:
        """Write a file unless it exists. `url` must identify `content`."""
        if not self.has_file(url):
            with translate_io_errors(self._directory, _WRITE_ACTION):
                write_bytes(self._directory / url, content)
            self._existing_urls.add(url)
        self._used_urls.add(url)

    def retain_files(self, urls: Iterable[str]) -> None:
        """Keep files of an earlier version from being deleted."""
        self._used_urls.update(urls)

    def add_data_script(self, callback_name: str, value: object) -> str:
        """Add a script that passes `value` to a global function, since a `file:` page may not fetch JSON.

        Returns:
            The script's URL.
        """
        json_text = json.dumps(value, separators=(",", ":"), allow_nan=False)
        script = f"{callback_name}(JSON.parse({json.dumps(json_text)}));\n"
        return self._add_hashed_file(script.encode(), suffix=".js")

    def add_asset(self, name: str) -> str:
        """Copy a file from `assets/`, and return its URL."""
        return self._add_hashed_file((_ASSET_DIRECTORY / name).read_bytes(), suffix=f"-{name}")

    def publish_page(self, template_name: str, *, script_urls: Sequence[str] = (), **context: object) -> Location:
        """Render a template from `assets/` as `index.html`, and delete unused files.

        Args:
            template_name: A template that extends `page.html`.
            script_urls: Loaded in this order.
            **context: The template's variables. They are HTML-escaped.

        Returns:
            The path of `index.html`.
        """
        template = _TEMPLATE_ENVIRONMENT.get_template(template_name)
        page = template.render(stylesheet_url=self.add_asset("report.css"), script_urls=script_urls, **context)
        with translate_io_errors(self._directory, _WRITE_ACTION):
            # The site name may come from a directory name that is not UTF-8.
            write_bytes(self._index_path, page.encode(errors="replace"))
            for url in self._existing_urls - self._used_urls:
                remove_file(self._directory / url)
        return self._index_path

    def _add_hashed_file(self, content: bytes, suffix: str) -> str:
        url = f"{DATA_SUBDIRECTORY}/{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
        self.add_file(url, content)
        return url
