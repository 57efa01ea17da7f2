"""Times fmha beside its peers. `fmha bench` is the front end; docs/benchmark.md has the method."""
