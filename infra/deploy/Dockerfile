# From the repository's root:
#   docker build -f infra/deploy/Dockerfile --target api -t inkmill-api .
#   docker build -f infra/deploy/Dockerfile --target worker -t inkmill-worker .

FROM python:3.12-slim-trixie AS python
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# Dependencies get layers of their own, so that a change of code does not fetch torch again.
FROM python AS requirements
WORKDIR /build
COPY pyproject.toml requirements.lock ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > worker.txt \
    && grep -vE '^torch[^a-z-]' worker.txt > api.txt

FROM python AS wheel
WORKDIR /build
COPY . .
RUN pip wheel --no-deps --wheel-dir dist .

FROM python AS base
RUN useradd --uid 10001 --no-create-home --home-dir /tmp inkmill && install -d -o inkmill /cache
# The model, and the kernels that workers compile. Mount a volume here.
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton PYTHONUNBUFFERED=1
ENTRYPOINT ["inkmill"]

FROM base AS api
RUN --mount=from=requirements,source=/build,target=/build pip install -c /build/requirements.lock -r /build/api.txt
RUN --mount=from=wheel,source=/build/dist,target=/dist pip install --no-deps /dist/*.whl
ENV INKMILL_HOST=0.0.0.0
USER 10001
EXPOSE 8000
CMD ["api"]

# torch's wheels bring the CUDA libraries, and the container runtime brings the driver.
FROM base AS worker
# Triton compiles its launchers at run time. The base image has Python's headers, but no C compiler.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=from=requirements,source=/build,target=/build pip install -c /build/requirements.lock -r /build/worker.txt
RUN --mount=from=wheel,source=/build/dist,target=/dist pip install --no-deps /dist/*.whl
# Some Kubernetes platforms mount the driver under /usr/local/nvidia without telling the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 INKMILL_HEALTH_PORT=8001
USER 10001
EXPOSE 8001
CMD ["worker"]
