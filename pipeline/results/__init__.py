"""Screening results: the Parquet store, queries, drift detection, exports and the site report."""
