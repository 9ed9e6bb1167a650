"""The benchmark command: `python -m benchmarks --help`. It needs Linux."""
