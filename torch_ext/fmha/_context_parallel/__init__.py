"""Context parallelism, in which each rank holds only some of the keys of a request."""
