# Targets: api (no torch), worker (measures CPU latency, and trains on CUDA if the container has a GPU), worker-gpu.
ARG BASE=python:3.14-slim
FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PYTHONUNBUFFERED=1 SWISHPRESS_DATA_DIR=/data
RUN useradd --create-home --uid 10001 swishpress && install -d -o swishpress -m 700 /data
WORKDIR /src
COPY constraints.txt pyproject.toml README.md ./
RUN pip install pip && pip install --group api
COPY swishpress swishpress
COPY service service
COPY worker worker

FROM base AS api
RUN pip install --no-deps .
USER swishpress
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=5s --start-period=20s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
CMD ["swishpress", "api", "--host", "0.0.0.0"]

FROM base AS worker
# GKE mounts the NVIDIA driver there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN pip install .
USER swishpress
WORKDIR /data
HEALTHCHECK --interval=20s --start-period=60s CMD ["swishpress", "worker", "--check"]
CMD ["swishpress", "worker"]

# Also takes jobs with serving_device=cuda, and exits without a GPU. onnxruntime and onnxruntime-gpu install the same
# files, so the CPU package is uninstalled first. The cuda extra adds cuRAND, which torch does not install.
FROM worker AS worker-gpu
ENV SWISHPRESS_REQUIRE_GPU=1
USER root
RUN pip uninstall --yes onnxruntime && pip install "onnxruntime-gpu[cuda]==$(sed -n 's/^onnxruntime==//p' /src/constraints.txt)"
USER swishpress
