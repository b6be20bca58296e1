# Run this on the Ray head, which writes the service discovery file named below.
global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ray
    # With token authentication on, Ray's metrics endpoints require the token too.
    authorization:
      credentials_file: /etc/sonofleet/token
    file_sd_configs:
      - files: [/var/lib/sonofleet/ray/prom_metrics_service_discovery.json]
    metric_relabel_configs:
      # Each run has a new WorkerId. Dropping that label gives each site one series across runs.
      - source_labels: [__name__]
        regex: ray_sonofleet_.*
        target_label: WorkerId
        replacement: ""
