# From the repository's root: docker build -f infra/containers/detectron2.Containerfile -t sonofleet:detectron2 .
# For a GPU, add: --build-arg BUILD='cuda*'
FROM condaforge/miniforge3
ARG BUILD="cpu*"
# detectron2 has no build beyond Python 3.13. CONDA_OVERRIDE_CUDA lets a host without a GPU resolve a CUDA build.
RUN CONDA_OVERRIDE_CUDA=12.9 mamba create -y -p /opt/env -c conda-forge python=3.13 "detectron2=0.6=${BUILD}" pip wget \
    && mamba clean -ay
ENV PATH=/opt/env/bin:$PATH
WORKDIR /opt/sonofleet
COPY pyproject.toml README.md LICENSE ./
COPY pipeline pipeline
COPY actors actors
COPY jobs jobs
COPY infra infra
RUN pip install --no-cache-dir . \
    && useradd --create-home --home-dir /var/lib/sonofleet --non-unique --uid 1000 sonofleet \
    && echo '{}' >/var/lib/sonofleet/ray_bootstrap_config.yaml
USER 1000
WORKDIR /var/lib/sonofleet
ENV HOME=/var/lib/sonofleet RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_DATA_USAGE_DISABLED=1 RAY_GRAFANA_HOST=DISABLED RAY_PROMETHEUS_HOST=disabled AWS_EC2_METADATA_DISABLED=true
CMD ["sonofleet", "doctor"]
