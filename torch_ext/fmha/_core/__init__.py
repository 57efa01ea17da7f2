"""What `fmha.ops` is built on: it loads the library, converts arguments and registers the ops with torch."""
