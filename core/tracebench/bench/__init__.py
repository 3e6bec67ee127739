"""The published benchmark, which simulates evidence policies, and the batch experiment on a real model.

Only their own commands import this package.
"""
