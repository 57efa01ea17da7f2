name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.local }}
    strategy:
      fail-fast: false
      matrix:
        # `local` is the wheel's local version, and the name of torch's index for that vendor.
        include:
          - { local: cpu, image: "ubuntu:22.04" }
          - { local: cu130, image: "nvidia/cuda:13.0.0-devel-ubuntu22.04" }
          - { local: rocm7.2, image: "rocm/dev-ubuntu-22.04:7.2.1" }
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      # A GPU toolkit and its torch need the room. A job's own `container` would start before this step.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - name: Build, install and check
        env:
          IMAGE: ${{ matrix.image }}
          LOCAL: ${{ matrix.local }}
          TORCH_INDEX: ${{ vars.TORCH_INDEX }}
        run: docker run --rm --env TORCH_INDEX --volume "$PWD:/src" --workdir /src "$IMAGE" ci/wheel "$LOCAL"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.local }}
          path: dist/*.whl
          if-no-files-found: error
