"""Local and S3 paths, atomic writes, locks, retries and the site log."""
