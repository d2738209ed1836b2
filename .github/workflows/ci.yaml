name: ci

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        # One test upgrades from the first release.
        with: {fetch-depth: 0}
      # The testbed is built from Debian's packages, and makes namespaces of its own.
      # PyPI's torch brings CUDA with it, in the environment and in the image, hence the larger disk.
      - name: make test
        run: |
          sudo mkdir -p /mnt/cache
          docker run --rm --privileged --cgroupns=host \
            --volume "$PWD:/src" --volume /mnt/cache:/root/.cache --workdir /src \
            python:3.11-bookworm \
            bash -c 'git config --global --add safe.directory /src && .ci/run'

  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    # Set the variable REGISTRY, such as registry.example.com/team, and the two secrets for it.
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      # Two CUDA images do not fit on the runner's first disk.
      - name: Move Docker to the larger disk
        run: |
          echo '{"data-root": "/mnt/docker"}' | sudo tee /etc/docker/daemon.json
          sudo systemctl restart docker
      - uses: docker/setup-buildx-action@v3
      - name: Log in
        env:
          NAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$NAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$NAME" --password-stdin <<<"$PASSWORD"
      - name: Build and push the images
        run: make images PUSH=1 PLATFORM=linux/amd64,linux/arm64 TAG="${GITHUB_REF_NAME#v}"
      - name: Package and push the chart
        run: |
          version="${GITHUB_REF_NAME#v}"
          sed -i "s|^  registry: \"\"|  registry: \"$REGISTRY\"|" charts/mpstrain/values.yaml
          helm package charts/mpstrain --version "$version" --app-version "$version"
          helm push "mpstrain-$version.tgz" "oci://$REGISTRY/charts"
