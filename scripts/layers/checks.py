"""The checks. Each yields one message for each violation."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from .parser import Module, RustPath
from .resolver import Crate, Import

Node = TypeVar("Node")

# Pairs of adjacent tokens that read a clock, take a lock or do I/O without naming a path.
IMPURE_SYNTAX_PATTERN = re.compile(r"async .+|\. (await|elapsed|lock)|(e?print(ln)?|dbg) !")


def format_path(path: RustPath) -> str:
    return "::".join(path)


def format_location(module: Module, line: int) -> str:
    return f"{os.path.relpath(module.file)}:{line}"


def format_import(found: Import) -> str:
    return f"{format_location(found.module, found.line)}: uses {format_path(found.target)}"


def is_within(module: Module, ancestors: Iterable[str]) -> bool:
    return any(f"{format_path(module.path)}::".startswith(f"{ancestor}::") for ancestor in ancestors)


def find_shortest_path(edges: Mapping[Node, Iterable[Node]], start: Node, end: Node) -> list[Node] | None:
    """Returns a path of at least one edge, so with `start == end` it finds a cycle."""
    paths, visited = deque([[start]]), {start}
    while paths:
        path = paths.popleft()
        for node in edges.get(path[-1], ()):
            if node == end:
                return [*path, node]
            if node not in visited:
                visited.add(node)
                paths.append([*path, node])
    return None


def check_layers(crate: Crate, parent_name: str, layers: Sequence[Sequence[str]]) -> Iterator[str]:
    parent = tuple(parent_name.split("::"))
    depth_by_path = {(*parent, name): depth for depth, layer in enumerate(layers) for name in layer}
    yield from check_modules_exist(crate, map(format_path, depth_by_path))
    for name in sorted(crate.list_children(parent)):
        if (*parent, name) not in depth_by_path:
            yield f"{format_location(crate.modules[*parent, name], 1)}: module {name} has no layer in rules.toml"
    for source, target, found in crate.find_sibling_imports():
        if source in depth_by_path and target in depth_by_path and depth_by_path[target] < depth_by_path[source]:
            yield f"{format_import(found)}, but {target[-1]} is in a higher layer than {source[-1]}"


def check_modules_exist(crate: Crate, module_names: Iterable[str]) -> Iterator[str]:
    """Prevents a rename from disabling a rule unnoticed."""
    for name in module_names:
        if tuple(name.split("::")) not in crate.modules:
            yield f"{format_location(crate.modules['crate',], 1)}: rules.toml names {name}, which does not exist"


def check_cycles(crate: Crate) -> Iterator[str]:
    edges: dict[RustPath, dict[RustPath, Import]] = defaultdict(dict)
    for source, target, found in crate.find_sibling_imports():
        edges[source].setdefault(target, found)
    reported_modules: set[RustPath] = set()
    for start in sorted(edges):
        if start not in reported_modules and (cycle := find_shortest_path(edges, start, start)):
            reported_modules.update(cycle)
            details = "".join(f"\n    {format_import(edges[source][target])}" for source, target in pairwise(cycle))
            yield f"import cycle in {format_path(start[:-1])}: {' -> '.join(path[-1] for path in cycle)}{details}"


def check_forbidden_imports(crate: Crate, rule: Mapping[str, Any], reason: str) -> Iterator[str]:
    yield from check_modules_exist(crate, rule["modules"])
    pattern = re.compile(rf"({'|'.join(rule['paths'])})\b")
    for found in crate.imports:
        is_covered = is_within(found.module, rule["modules"]) and not is_within(
            found.module, rule.get("except_modules", [])
        )
        if is_covered and pattern.match(format_path(found.target)):
            yield f"{format_import(found)}, but {reason}"


def check_decision_modules(crate: Crate, rule: Mapping[str, Any]) -> Iterator[str]:
    reason = "a decision module must not use a clock, a lock or I/O"
    yield from check_forbidden_imports(crate, rule, reason)
    for module in crate.modules.values():
        if is_within(module, rule["modules"]):
            for first, second in pairwise(module.tokens):
                if IMPURE_SYNTAX_PATTERN.fullmatch(f"{first.text} {second.text}"):
                    yield f"{format_location(module, first.line)}: uses `{first.text} {second.text}`, but {reason}"


def check_dependencies(metadata: Mapping[str, Any], rules: Mapping[str, Sequence[str]]) -> Iterator[str]:
    name_by_id = {package["id"]: package["name"] for package in metadata["packages"]}
    member_names = sorted(name_by_id[member_id] for member_id in metadata["workspace_members"])
    edges: dict[str, list[str]] = defaultdict(list)
    for node in metadata["resolve"]["nodes"]:
        for dependency in node["deps"]:
            if any(usage["kind"] != "dev" for usage in dependency["dep_kinds"]):
                edges[name_by_id[node["id"]]].append(name_by_id[dependency["pkg"]])
    for name in sorted(set(member_names) ^ set(rules)):
        yield f"{name} must be both a workspace member and a key of forbidden_dependencies in rules.toml"
    for name, forbidden_names in rules.items():
        for forbidden_name in [*forbidden_names, *(member_names if "workspace" in forbidden_names else [])]:
            if chain := find_shortest_path(edges, name, forbidden_name):
                yield f"{name} must not depend on {forbidden_name}: {' -> '.join(chain)}"
