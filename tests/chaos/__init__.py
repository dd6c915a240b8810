"""Runs multi-turn sessions on the test cluster under a small quota and random faults, and audits the outcome."""
