"""Benchmarks. Run each from the repository root: python -m bench.NAME"""
