# From the repository's root: docker build -f deploy/Dockerfile --target cpu -t outboard:cpu .

FROM python:3.12-slim AS base
RUN useradd --uid 7460 --create-home outboard && install -d -o outboard -g outboard -m 700 /data
WORKDIR /source
COPY pyproject.toml README.md ./
COPY client client
COPY kernels kernels
COPY server server
# `serve`, `health` and `user` all read these.
ENV OUTBOARD_DATA=/data OUTBOARD_LISTEN=0.0.0.0:7460 OUTBOARD_LOG_FORMAT=json
VOLUME /data
EXPOSE 7460
HEALTHCHECK --interval=30s --timeout=15s --start-period=2m CMD ["outboard", "health"]
CMD ["outboard", "serve"]

# The CUDA libraries come as wheels, and the container runtime lends the host's driver.
FROM base AS cuda
ARG CUDA=12
RUN pip install --no-cache-dir ".[cuda${CUDA}]"
ENV OUTBOARD_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 7460

FROM base AS cpu
RUN pip install --no-cache-dir ".[server]"
ENV OUTBOARD_DEVICE=cpu
USER 7460
