"""Command-line interface. Each command is a module that runs as `sonofleet NAME` or `python -m jobs.NAME`."""
