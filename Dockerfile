FROM python:3.14-slim AS build

# `--build-arg EXTRAS="compare cuda"` selects the CUDA build of torch, and TORCH_INDEX another index for the CPU build.
ARG EXTRAS=compare
ARG TORCH_INDEX
ENV UV_PROJECT_ENVIRONMENT=/opt/semlink UV_PYTHON_DOWNLOADS=never UV_LINK_MODE=copy UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY . .
# Without --reinstall-package, uv would take semlink's own wheel from the cache after its source has changed.
RUN --mount=type=cache,target=/root/.cache/uv \
    python scripts/install.py --no-editable --reinstall-package=semlink --extras $EXTRAS

FROM python:3.14-slim

COPY --from=build /opt/semlink /opt/semlink
# A new volume takes the owner of the directory that it is mounted on.
RUN useradd --create-home --uid 10001 semlink && install -d -o semlink -g semlink /state /models /secrets
USER semlink
WORKDIR /home/semlink
ENV PATH=/opt/semlink/bin:$PATH SEMLINK_STATE=/state SEMLINK_CACHE=/models/semlink HF_HOME=/models MALLOC_ARENA_MAX=1
CMD ["semlink", "--help"]
