"""Speed against the copy floor and the peers. Run `python -m benchmarks`."""
