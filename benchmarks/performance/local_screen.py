"""`sonofleet screen` in one process, on all of its cores, without Ray: the baseline of the throughput benchmark.

python -m benchmarks.performance.local_screen INPUT --model M --out DIR [--views NAME]
"""

from pathlib import Path
from typing import get_args

from benchmarks.common.command_line import create_parser
from benchmarks.common.processes import get_cpu_ids
from pipeline.core.settings import ScreenSettings, ViewSetName
from pipeline.models.device import configure_cpu_threads
from pipeline.models.registry import open_model
from pipeline.results.run import open_run
from pipeline.results.schema import RunConfig
from pipeline.screening.local import LocalReaderPool, LocalScreener
from pipeline.screening.protocol import resolve_protocol


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--views", choices=get_args(ViewSetName), default="fast")
    options = parser.parse_args()
    configure_cpu_threads(len(get_cpu_ids()))

    model = open_model(options.model)
    settings = ScreenSettings(views=options.views)
    protocol = resolve_protocol(None, model.manifest)
    precision = settings.resolve_precision(model.manifest.architecture.framework)
    screener = LocalScreener.from_model(model, protocol, precision)
    config = RunConfig.from_models(screener.models, settings)
    with open_run(options.input, options.out, config) as run:
        file_count = sum(len(batch) for batch in run.screen(LocalReaderPool(run.source), screener))
    print(f"Processed {file_count} files")


if __name__ == "__main__":
    main()
