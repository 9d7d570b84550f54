# Build from the repository's root: docker build -f compose/Dockerfile .
FROM python:3.15-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY worker worker
RUN python -m venv /opt/settleq && /opt/settleq/bin/pip install --no-cache-dir .

FROM python:3.15-slim
# The owner runs Git. A partial clone fetches over HTTPS or SSH.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git openssh-client \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/settleq /opt/settleq
RUN useradd --uid 10001 --no-create-home settleq
# The owner runs as its repository's uid, which has no account and so no home here.
ENV PATH=/opt/settleq/bin:$PATH HOME=/tmp
USER 10001
CMD ["settleq", "worker"]
