name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
      - id: check
        name: Check the tag and the repository's settings
        env:
          REGISTRY: ${{ vars.REGISTRY }}
        run: |
          if ! grep --quiet --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml; then
            echo "::error::The tag $GITHUB_REF_NAME is not the version in pyproject.toml. Raise the version, and tag that commit."
            exit 1
          fi
          if [[ $REGISTRY != */* ]]; then
            echo "::error::Set the repository variable REGISTRY to the HOST/OWNER that gets the image and the chart."
            exit 1
          fi

  tests:
    needs: check
    uses: ./.github/workflows/tests.yaml

  e2e:
    needs: check
    uses: ./.github/workflows/e2e.yaml

  build:
    needs: check
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: azure/setup-helm@v4
      - run: pip install --quiet -c constraints.txt build hatchling
      - id: package
        name: Build the wheel, and the chart with the published image as its default
        env:
          REGISTRY: ${{ vars.REGISTRY }}
        run: |
          python -m build --no-isolation --outdir "$RUNNER_TEMP/dist/python"
          cp -r charts/perdure "$RUNNER_TEMP/chart"
          sed -i "0,\|^  repository: \"\"$|s||  repository: $REGISTRY/perdure|" "$RUNNER_TEMP/chart/values.yaml"
          helm package "$RUNNER_TEMP/chart" --destination "$RUNNER_TEMP/dist/chart"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: ${{ runner.temp }}/dist

  # The image goes first, so that no published chart names one that is missing.
  image-and-chart:
    needs: [tests, e2e, build]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: ${{ runner.temp }}/dist
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Sign in to the registry
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
      - name: Publish the image
        run: |
          docker buildx build --push --platform linux/amd64,linux/arm64 --sbom true \
            --tag "$REGISTRY/perdure:${GITHUB_REF_NAME#v}" .
      - name: Publish the chart
        run: helm push "$RUNNER_TEMP"/dist/chart/*.tgz "oci://$REGISTRY/charts"

  wheel:
    needs: image-and-chart
    runs-on: ubuntu-latest
    timeout-minutes: 10
    environment: release
    permissions:
      contents: write
      id-token: write # Trusted publishing needs no stored token.
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist/python
      - name: Make a release of the tag
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/python/* dist/chart/*
