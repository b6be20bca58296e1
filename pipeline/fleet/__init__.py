"""Multi-site operation: the fleet file, actor placement, health checks, and the summaries that sites return."""
