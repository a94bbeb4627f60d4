# A head on AWS, with GPU spot workers and CPU workers that scale from zero. See docs/cluster.md.
# Before `ray up ray_cluster.yaml`, set the account, the region and the two instance profiles.
cluster_name: lookonce
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: 111122223333.dkr.ecr.us-west-2.amazonaws.com/lookonce # built from infra/Dockerfile
  container_name: lookonce
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/etc/ray/auth_token
    - --env LOOKONCE_CONFIG=/etc/lookonce/lookonce.toml
    - --env LOOKONCE_DEVICE=cuda # `auto` would take the first node to come, a CPU one

# These run on each machine, before Docker pulls the image.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2 |
    docker login --username AWS --password-stdin 111122223333.dkr.ecr.us-west-2.amazonaws.com

# Folders, because a container keeps seeing the old version of a single mounted file.
file_mounts:
  /etc/ray: ~/.ray # holds the token from `ray get-auth-token --generate`
  /etc/lookonce: infra

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 }
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default image has a CUDA 11 driver, and torch needs driver 580 or later.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: { Name: lookonce-head } # all three of infra/iam-*.json
      BlockDeviceMappings: &disk
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 150, VolumeType: gp3, Encrypted: true } }
  gpu_spot:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 8, GPU: 1 }
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: { MarketType: spot }
      ImageId: *image
      IamInstanceProfile: { Name: lookonce-worker } # infra/iam-policy.json and iam-image.json
      BlockDeviceMappings: *disk
  cpu: # on demand, so that `--device cpu` works on a night with no spot GPUs
    min_workers: 0
    max_workers: 4
    resources: { CPU: 16 }
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      IamInstanceProfile: { Name: lookonce-worker }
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
