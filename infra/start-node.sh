#!/bin/sh
# Start one Ray node, with token authentication enabled, and telemetry and cloud metadata requests disabled.
#   start-node.sh head [RAY OPTIONS]
#   start-node.sh worker HEAD:PORT [RAY OPTIONS]
# Settings come from the environment, or from /etc/sonofleet/node.env: see node.env.example.
set -eu
set -a
# shellcheck disable=SC1091
[ ! -r /etc/sonofleet/node.env ] || . /etc/sonofleet/node.env

: "${SONOFLEET_NODE_IP:?set it to the address at which the other nodes reach this one}"
: "${RAY_AUTH_TOKEN_PATH:?set it to a file that holds the token of the cluster}"
[ -s "$RAY_AUTH_TOKEN_PATH" ] || { echo "$RAY_AUTH_TOKEN_PATH is missing or empty" >&2; exit 1; }
export RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=disabled
export RAY_DATA_USAGE_DISABLED=1
# At the default OpenMP spin count, one competing process slows torch's threads tenfold.
: "${GOMP_SPINCOUNT:=1000}"
: "${RAY_GRAFANA_HOST:=DISABLED}" "${RAY_PROMETHEUS_HOST:=disabled}" "${AWS_EC2_METADATA_DISABLED:=true}"
: "${AWS_CONFIG_FILE:=$HOME/.aws/config}" "${AWS_SHARED_CREDENTIALS_FILE:=$HOME/.aws/credentials}"
HOME=${SONOFLEET_STATE:-/var/lib/sonofleet}
export RAY_TMPDIR="$HOME"
set +a

# Ray sets its temporary directory to mode 0777, so its parent keeps other users out. Prometheus needs the group.
umask 027
mkdir -p "$HOME"
chmod o-rwx "$HOME"
cd "$HOME"
# Without this file, the head queries three cloud metadata addresses to detect its cloud provider.
[ -e ray_bootstrap_config.yaml ] || echo '{}' >ray_bootstrap_config.yaml

case ${1:-} in
head)
  shift
  # A head without a site offers no resources, so no detector actor is scheduled on it.
  [ -n "${SONOFLEET_SITE:-}" ] || set -- --num-cpus 0 --num-gpus 0 "$@"
  set -- --head --port 6379 --dashboard-host "${SONOFLEET_DASHBOARD_HOST:-127.0.0.1}" --disable-usage-stats "$@"
  ;;
worker)
  : "${SONOFLEET_SITE:?set it to the name of this site in fleet.yaml}"
  head=${2:?expected HOST:PORT of the head node}
  shift 2
  set -- --address "$head" "$@"
  ;;
*)
  echo "usage: start-node.sh head | worker HEAD:PORT" >&2
  exit 2
  ;;
esac
[ -z "${SONOFLEET_SITE:-}" ] || set -- --labels "site=$SONOFLEET_SITE" "$@"
# An explicit TPU count skips autodetection, which can query a metadata host.
exec ray start --node-ip-address "$SONOFLEET_NODE_IP" --metrics-export-port 8080 --resources '{"TPU": 0}' "$@"
