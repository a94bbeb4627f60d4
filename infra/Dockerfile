# One image for the head and the workers. From the project's root:
#   docker build -f infra/Dockerfile -t my-registry/lookonce .
# PyPI's torch brings its own CUDA 13 libraries, so the host needs only a driver, 580 or later.
FROM python:3.11-slim

# Ray's head starts workers with ssh and rsync, and KubeRay's probes use wget.
# Debian withdraws each version once it is patched, so a pin would only break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/lookonce
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

# Without the first two, `docker run --runtime=nvidia` gives the container no GPU.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LOOKONCE_CONFIG=/opt/lookonce/infra/lookonce.toml \
    LOOKONCE_CACHE=/var/cache/lookonce \
    HF_HOME=/var/cache/lookonce/huggingface \
    RAY_USAGE_STATS_ENABLED=0
RUN lookonce models fetch
