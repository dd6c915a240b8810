"""The benchmark that `make bench` runs. docs/performance.md describes the method.

The benchmark has three groups of parts: `runner`, `node` and `scale`. Each part yields instances of `results.Row`,
which `report` and `chart` render. `plan` defines the input sizes and repetition counts, `builds` locates the binaries
under test, and `inputs` generates files from a seed.
"""
