#!/bin/bash
# Makes a cluster, builds the images into it, runs the suite and removes the cluster.
# Name steps to run only those: run.sh up images test. Arguments after "test" go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

cache=${PERDURE_E2E_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/perdure/e2e}
mkdir -p "$cache"

# Unpacks the first release, which the upgrade test starts from, and prints its directory.
released_source() {
  local commit
  commit=$(.venv/bin/python -c 'from tests.compatibility.trees import RELEASE; print(RELEASE)')
  mkdir -p "$cache/released"
  git archive "$commit" | tar -x -C "$cache/released"
  echo "$cache/released"
}

# ---- kind

kind_up() { kind create cluster --name perdure-e2e --kubeconfig "$cache/kubeconfig" --wait 3m; }
kind_down() { kind delete cluster --name perdure-e2e --kubeconfig "$cache/kubeconfig"; }
kind_exec() { KUBECONFIG=$cache/kubeconfig "$@"; }

kind_images() {
  docker build -t perdure:dev .
  docker build -t orders:dev examples/kubernetes
  docker build -t perdure:released "$(released_source)"
  kind load docker-image --name perdure-e2e perdure:dev orders:dev perdure:released
}

# ---- The node that needs no Docker

export TEST_CLUSTER_TOOLS=$cache/tools TEST_CLUSTER_WORK=$cache/work

node_down() { e2e/node/cluster.sh down; }
node_exec() { e2e/node/cluster.sh exec "$@"; }

# node_image NAME ARGS...
node_image() {
  e2e/node/cluster.sh build --quiet --layers -t "$@"
  e2e/node/cluster.sh load-image "$1"
}

node_up() {
  if ! cmp -s e2e/node/install-tools.sh "$cache/installed"; then
    apt-get update -qq
    e2e/node/install-tools.sh "$TEST_CLUSTER_TOOLS"
    cp e2e/node/install-tools.sh "$cache/installed"
  fi
  e2e/node/cluster.sh up
  # Nothing can be pulled, so stand-ins take the names of the images that the manifests ask for.
  local etcd postgres
  etcd=$(.venv/bin/python -c 'import sys, yaml
print("{repository}:{tag}".format_map(yaml.safe_load(sys.stdin)["etcd"]["image"]))' < charts/perdure/values.yaml)
  postgres=$(awk '$1 == "image:" { print $2 }' examples/kubernetes/database.yaml)
  node_image "$etcd" -f e2e/node/etcd.Dockerfile "$TEST_CLUSTER_TOOLS/bin"
  node_image "$postgres" -f e2e/node/postgres.Dockerfile "$TEST_CLUSTER_TOOLS/postgresql"
}

node_images() {
  # Builds have no network either: the base image's pip looks in /wheels.
  if ! cmp -s constraints.txt "$cache/wheels/constraints.txt"; then
    .venv/bin/pip download --quiet --disable-pip-version-check --dest "$cache/wheels" \
      --python-version 3.11 --no-deps -r constraints.txt async-timeout  # redis needs it before 3.11.3
    cp constraints.txt "$cache/wheels/"
  fi
  if ! cmp -s "$(released_source)/constraints.txt" "$cache/wheels/released.txt"; then
    .venv/bin/pip download --quiet --disable-pip-version-check --dest "$cache/wheels" \
      --python-version 3.11 --no-deps -r "$cache/released/constraints.txt"
    cp "$cache/released/constraints.txt" "$cache/wheels/released.txt"
  fi
  local offline=(--build-arg BASE_IMAGE=localhost/python-base:local -v "$cache/wheels:/wheels:ro")
  node_image perdure:dev "${offline[@]}" .
  node_image perdure:released "${offline[@]}" "$(released_source)"
  node_image orders:dev "${offline[@]}" examples/kubernetes
}

# ---- Either

route=node
if command -v kind > /dev/null && docker info &> /dev/null; then
  route=kind
elif ((EUID != 0)) || ! command -v micromamba > /dev/null; then
  echo "The end-to-end tests need Docker and kind, or else root and micromamba: see e2e/README.md." >&2
  exit 1
fi

if (($# == 0)); then
  trap '"${route}_down"' EXIT
  set -- up images test
fi
while (($#)); do
  step=$1; shift
  case $step in
    up | images | down) "${route}_$step" ;;
    exec) "${route}_exec" "$@"; break ;;
    test) "${route}_exec" .venv/bin/pytest e2e -v --durations=10 "$@"; break ;;
    *) echo "usage: $0 [up] [images] [test PYTEST_ARGS... | exec COMMAND... | down]" >&2; exit 2 ;;
  esac
done
