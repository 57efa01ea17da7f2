import os

# These need a GPU build and the stand-in runtime, which ci/stand-in provides.
collect_ignore_glob = [] if "FMHA_STAND_IN_GPUS" in os.environ else ["test_*.py"]
