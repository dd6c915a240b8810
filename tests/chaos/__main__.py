"""Runs sessions under random faults, and exits with code 1 if the audit finds an invariant violation."""

import argparse
import sys

from chaos.run import run_chaos
from harness.cluster import Cluster


def main() -> int:
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with Cluster() as cluster:
        cluster.install()
        namespace = cluster.create_unique_namespace("chaos")
        print(f"==> {options.sessions} sessions in the namespace {namespace.name}", flush=True)
        outcome = run_chaos(namespace, options.sessions, options.seed)
        violation_counts = {name: len(violations) for name, violations in outcome.violations.items()}
        print(f"Took {outcome.seconds:.0f} s")
        for title, counts in [
            ("Faults", outcome.fault_counts),
            ("Work", outcome.work_counts),
            ("Audit", violation_counts),
        ]:
            print(f"{title}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
        if any(violation_counts.values()):
            print(outcome.violations, f"The namespace {namespace.name} is kept for inspection.", sep="\n")
            return 1
        namespace.delete_namespace()
    return 0


if __name__ == "__main__":
    sys.exit(main())
