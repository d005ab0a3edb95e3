# Build this from the repository's root: docker build --file deploy/Dockerfile --tag pd .

FROM python:3.11-slim-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# PyPI's torch would bring gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt .
RUN python -m venv /opt/pd \
    && /opt/pd/bin/pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch

COPY . .
RUN /opt/pd/bin/pip install --constraint constraints.txt .


FROM python:3.11-slim-bookworm
ARG PACKAGES=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini libucx0 ibverbs-providers $PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /cache pd
COPY --from=build /opt/pd /opt/pd

# Models, compiled kernels and packed weights all go under /cache.
ENV PATH=/opt/pd/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001:10001
EXPOSE 8000

# pd runs under an init process. As process 1, a node that is still loading would never get its SIGTERM.
ENTRYPOINT ["tini", "--", "pd"]
CMD ["serve", "--host", "0.0.0.0"]
