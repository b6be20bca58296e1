"""Run one task at every site of a fleet, and collect the summaries.

    coordinator ─┬─ site_launcher ── site (a SiteActor on one of the site's nodes)
                 └─ dedicated_cluster ── Jobs API ── the same command, on the site's own cluster

`task`, `coordinator` and `dedicated_cluster` do not import Ray. The other modules do, so they may be imported only
inside `connect_to_ray`, which sets the environment that Ray reads at import.
"""
