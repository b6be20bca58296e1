# A shared on-premises cluster, for `ray up ray_cluster.yaml`.
# This format has no per-node labels, so each machine sets SONOFLEET_SITE in /etc/sonofleet/node.env.
# Each machine also needs sonofleet in /opt/sonofleet, installed once with `./run sonofleet doctor`.
cluster_name: sonofleet
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: sonofleet

max_workers: 2

# No files are synchronized between machines.
file_mounts: {}
setup_commands: []

head_start_ray_commands:
  - /opt/sonofleet/.venv/bin/ray stop
  - SONOFLEET_STATE=$HOME /opt/sonofleet/infra/start-node.sh head --autoscaling-config "$HOME/ray_bootstrap_config.yaml"

worker_start_ray_commands:
  - /opt/sonofleet/.venv/bin/ray stop
  - SONOFLEET_STATE=$HOME /opt/sonofleet/infra/start-node.sh worker "$RAY_HEAD_IP:6379"
