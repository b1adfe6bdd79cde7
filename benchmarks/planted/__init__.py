"""Faulty and honest ports of three models, for the benchmark of the verdict and for the tests."""
