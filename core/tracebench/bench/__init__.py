"""The benchmarks: the simulation of evidence policies, and the batch experiment on a real model."""
