"""The benchmarks. docs/performance.md gives their commands and their method."""
