# From the repository's root: docker build -f infra/containers/torchvision.Containerfile -t sonofleet .
FROM python:3.14-slim
# KubeRay's health probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/sonofleet
COPY pyproject.toml README.md LICENSE ./
COPY pipeline pipeline
COPY actors actors
COPY jobs jobs
COPY infra infra
RUN pip install --no-cache-dir . \
    && useradd --create-home --home-dir /var/lib/sonofleet --uid 1000 sonofleet \
    && echo '{}' >/var/lib/sonofleet/ray_bootstrap_config.yaml
USER 1000
WORKDIR /var/lib/sonofleet
ENV HOME=/var/lib/sonofleet RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_DATA_USAGE_DISABLED=1 RAY_GRAFANA_HOST=DISABLED RAY_PROMETHEUS_HOST=disabled AWS_EC2_METADATA_DISABLED=true
CMD ["sonofleet", "doctor"]
