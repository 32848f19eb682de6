"""Measurements beside our peers: `python -m benchmarks --help`. Each module here with a `run` is one."""
