# A run's gauges go stale soon after it ends, so rules read the last value within 26 h: one daily run plus a margin.
groups:
  - name: sonofleet
    rules:
      - alert: SiteRunFailed
        expr: min by (site) (last_over_time(ray_sonofleet_run_finished[26h])) == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} did not finish its run. Run `sonofleet doctor --fleet` for the cause."
      - alert: SiteMissedANight
        expr: time() - max by (site) (max_over_time(ray_sonofleet_finished_at[14d])) > 26 * 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} has finished no run for 26 hours."
      - alert: ManyFilesFailed
        expr: >
          max by (site) (last_over_time(ray_sonofleet_files{status="failed"}[26h]))
          > 0.05 * max by (site) (last_over_time(ray_sonofleet_files{status="ok"}[26h])) + 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the new files at {{ $labels.site }} failed. Its report lists them."
      - alert: NoNewScans
        expr: max by (site) (max_over_time(ray_sonofleet_files{status="ok"}[4d])) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has screened no new file for four days. Check its export and its mounts."
      - alert: RunStalled
        expr: max by (site) (ray_sonofleet_files_waiting > 0 and changes(ray_sonofleet_files_waiting[30m]) == 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has finished no file for an hour."
      - alert: ManyExamsIncomplete
        expr: >
          max by (site) (last_over_time(ray_sonofleet_exams_updated{status="incomplete"}[26h]))
          > 0.25 * sum by (site) (max by (site, status) (last_over_time(ray_sonofleet_exams_updated{status!="not-audited"}[26h]))) + 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 25% of the new or changed exams at {{ $labels.site }} are incomplete. Its report says what each lacks."
      - alert: NoExamAudited
        expr: >
          max by (site) (last_over_time(ray_sonofleet_exams_updated{status="not-audited"}[26h])) >= 10
          and max by (site) (last_over_time(ray_sonofleet_exams_updated{status!="not-audited"}[26h])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No new exam at {{ $labels.site }} has a known type. Check the keywords of its exam protocol, or set `exam_type`."
      # One alert for each drifting plane. A scanner's alert has no `plane` label if the site's model names no plane.
      - alert: ScannerDrift
        expr: >
          max by (site, scanner, plane) (last_over_time(ray_sonofleet_plane_drift[26h])) == 1
          or on (site, scanner) max by (site, scanner) (last_over_time(ray_sonofleet_drift[26h])) == 1
        labels: {severity: warning}
        annotations:
          summary: "Scanner {{ $labels.scanner }} at {{ $labels.site }} has drifted from its baseline{{ with $labels.plane }} in {{ . }}{{ end }}. The site's report identifies it."
          command: "sonofleet adapt --fleet fleet.yaml --site {{ $labels.site }}"
