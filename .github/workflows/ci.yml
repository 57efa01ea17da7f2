name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    name: ${{ matrix.stage || 'cpu' }}
    strategy:
      fail-fast: false
      matrix:
        # At night each stage of ci/nightly is a job, since together they take longer than a job may.
        stage: >-
          ${{ fromJSON(github.event_name == 'schedule' && '["slow", "sanitize", "amd-compilers", "ptx", "aarch64",
          "old-transformers", "architectures", "engines", "old-torch", "families", "rehearsal", "mutants"]' || '[""]') }}
    runs-on: ubuntu-latest
    container:
      image: debian:12
      # ci/engines confines its servers to a network namespace, which Docker's default profiles forbid.
      options: --security-opt seccomp=unconfined --security-opt apparmor=unconfined
    timeout-minutes: ${{ github.event_name == 'schedule' && 300 || 90 }}
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git ca-certificates curl bzip2
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: bash ${{ github.event_name == 'schedule' && 'ci/nightly' || '.ci/run' }} ${{ matrix.stage }}

  gpu:
    # These are our own machines, so they never run a pull request's code.
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        gpu: [mi300, mi355, h100]
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: 80
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu quick
      - name: The longer stages, each within its own time limit
        run: |
          status=0
          for stage in tests memcheck racecheck initcheck synccheck bench bench-long; do
            ci/gpu "$stage" || status=1
          done
          exit "$status"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.gpu }}
          path: build/gpu-report.txt
