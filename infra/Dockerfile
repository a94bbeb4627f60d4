# One image for the head and the workers. From the project's root:
#   docker build -f infra/Dockerfile -t my-registry/lookonce .
# PyPI's torch brings its own CUDA libraries, so the host needs only the driver.
FROM python:3.11-slim

# Ray's launcher copies files with rsync, and KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/lookonce
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

ENV LOOKONCE_CONFIG=/opt/lookonce/infra/lookonce.toml \
    LOOKONCE_CACHE=/var/cache/lookonce \
    RAY_USAGE_STATS_ENABLED=0
RUN lookonce models fetch
