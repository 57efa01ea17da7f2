# Each file needs its engine's environment, where ci/engines runs it by name.
collect_ignore_glob = ["test_*.py"]
