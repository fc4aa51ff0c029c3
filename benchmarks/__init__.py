"""Speed measurements against two baselines. `python -m benchmarks.speed --help` explains them."""
