# One image runs the sidecar, the scheduler and the operator. Any base with Python 3.11 or later
# and pip will do.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
    && python -m venv --without-pip /opt/perdure \
    && pip --python /opt/perdure/bin/python install --quiet -c constraints.txt -r requirements.txt \
    && pip install --quiet -c constraints.txt hatchling

FROM dependencies AS source
COPY README.md LICENSE ./
COPY common common
COPY sidecar sidecar
COPY scheduler scheduler
COPY operator operator
COPY cli cli
# Staged apart from the dependencies, so that a change of source replaces one small layer.
RUN hatchling build --target wheel \
    && pip --python /opt/perdure/bin/python install --quiet --no-deps --no-warn-script-location \
        --root /staged dist/*.whl

FROM ${BASE_IMAGE}
# The python images leave out the standard library's bytecode, and a read-only root cannot cache it.
RUN python -m compileall -q -x '/(test|tests|lib2to3|site-packages)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=dependencies /opt/perdure /opt/perdure
COPY --from=source /staged/opt/perdure /opt/perdure
ENV PATH=/opt/perdure/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["perdure"]
