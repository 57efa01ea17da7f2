"""The logic of setup.py. The sdist includes this package, and the wheel does not."""
