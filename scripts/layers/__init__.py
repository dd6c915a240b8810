"""Checks the workspace against the import and dependency rules in rules.toml.

Usage: cargo metadata --format-version 1 | python -m scripts.layers
"""
