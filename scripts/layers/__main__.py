import json
import sys
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import checks
from .resolver import Crate

RULES_FILE = Path(__file__).with_name("rules.toml")


def check_library(package_name: str, crate: Crate, rules: Mapping[str, Any]) -> Iterator[str]:
    for parent_name, layers in rules["layers"].get(package_name, {}).items():
        yield from checks.check_layers(crate, parent_name, layers)
    for rule in rules["forbidden_imports"]:
        if rule["package"] == package_name:
            yield from checks.check_forbidden_imports(crate, rule, rule["reason"])
    if rules["decisions"]["package"] == package_name:
        yield from checks.check_decision_modules(crate, rules["decisions"])


def check_workspace(metadata: Mapping[str, Any], rules: Mapping[str, Any]) -> Iterator[str]:
    yield from checks.check_dependencies(metadata, rules["forbidden_dependencies"])
    for package in metadata["packages"]:
        if package["id"] in metadata["workspace_members"]:
            for target in package["targets"]:
                crate = Crate(Path(target["src_path"]))
                yield from checks.check_cycles(crate)
                if "lib" in target["kind"]:
                    yield from check_library(package["name"], crate, rules)


def main() -> int:
    metadata_json = sys.stdin.read()
    if not metadata_json:
        sys.exit("error: expected the output of `cargo metadata` on stdin, but it is empty")
    # A dict removes duplicates and keeps the order.
    violations = dict.fromkeys(check_workspace(json.loads(metadata_json), tomllib.loads(RULES_FILE.read_text())))
    for violation in violations:
        print(f"error: {violation}", file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
