"""Speed and memory against the peers; run `python -m benchmarks --help`."""
