"""Benchmarks: `python3 -m benches.NAME`, for cpu, latency, credits, streams and outage.

Each runs on loopback against a mock API and builds a release binary, unless RATIOND_BIN names
one. They need Linux and Python's standard library, and the last also the vendor's SDK.
"""
