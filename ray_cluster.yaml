# A CPU head on AWS, with GPU spot workers that scale from zero. See docs/nightly.md.
# Before `ray up ray_cluster.yaml`, set the image, the region and the two instance profiles.
cluster_name: lookonce
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-registry/lookonce # built from infra/Dockerfile
  container_name: lookonce
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/etc/lookonce/auth_token
    - --env LOOKONCE_CONFIG=/etc/lookonce/lookonce.toml
    - --env LOOKONCE_DEVICE=cuda # never the head's CPUs

file_mounts:
  /etc/lookonce/auth_token: ~/.ray/auth_token # from `ray get-auth-token --generate`
  /etc/lookonce/lookonce.toml: infra/lookonce.toml

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 }
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: { Name: lookonce-head } # infra/iam-policy.json, and Ray's autoscaler
      BlockDeviceMappings: &disk
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 150, VolumeType: gp3, Encrypted: true } }
  gpu_spot:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 8, GPU: 1 }
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: { MarketType: spot }
      IamInstanceProfile: { Name: lookonce-worker } # infra/iam-policy.json
      BlockDeviceMappings: *disk

setup_commands: [] # the image has everything
head_setup_commands: []

# Jobs start in the folder that the head started in, which is what finds jobs/detect.py.
head_start_ray_commands:
  - ray stop
  - >-
    cd /opt/lookonce && ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
