"""Resolves each path that a module mentions to its definition, through `use` declarations and re-exports."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .parser import Module, RustPath, parse_crate

# The (module, name) lookups in progress. Glob imports can be mutually recursive.
Lookups = frozenset[tuple[RustPath, str]]


@dataclass(frozen=True)
class Import:
    """A use of the absolute path `target` in `module`. A path into another crate starts with that crate's name."""

    module: Module
    line: int
    target: RustPath


class Crate:
    def __init__(self, root_file: Path) -> None:
        self.modules = parse_crate(root_file)
        self.imports = [found for module in self.modules.values() for found in self.resolve_imports(module)]

    def resolve_imports(self, module: Module) -> Iterator[Import]:
        for reference in module.references:
            is_single_name = len(reference.path) == 1 and not reference.is_use
            # A single name adds a dependency only if a glob import provides it. Otherwise it is a variable, a local
            # item, or a name whose `use` declaration is a reference already.
            if is_single_name and not module.glob_imports:
                continue
            target = self.resolve_path(module.path, reference.path, frozenset())
            if not is_single_name or (target != reference.path and target not in self.modules):
                yield Import(module, reference.line, target)

    def resolve_path(self, scope: RustPath, path: RustPath, lookups: Lookups) -> RustPath:
        resolved = ("crate",) if path[0] == "crate" else self.resolve_name(scope, path[0], lookups) or path[:1]
        for name in path[1:]:
            resolved = self.resolve_name(resolved, name, lookups) or (*resolved, name)
        return resolved

    def resolve_name(self, scope: RustPath, name: str, lookups: Lookups) -> RustPath | None:
        """Returns the absolute path of `name` in the module `scope`, or None if the module has no such name."""
        module = self.modules.get(scope)
        if module is None or (scope, name) in lookups:
            return None
        lookups |= {(scope, name)}
        if name == "self":
            return scope
        if name == "super":
            return scope[:-1]
        if name in module.item_names or (*scope, name) in self.modules:
            return (*scope, name)
        if name in module.imports_by_name:
            return self.resolve_path(scope, module.imports_by_name[name], lookups)
        for glob_import in module.glob_imports:
            if resolved := self.resolve_name(self.resolve_path(scope, glob_import, lookups), name, lookups):
                return resolved
        return None

    def list_children(self, parent: RustPath) -> set[str]:
        return {path[-1] for path in self.modules if path[:-1] == parent}

    def find_sibling_imports(self) -> Iterator[tuple[RustPath, RustPath, Import]]:
        """Yields each import that crosses from one module's subtree into a sibling's, with those two siblings."""
        for found in self.imports:
            source, target = found.module.path, found.target
            for depth in range(1, min(len(source), len(target)) + 1):
                if source[:depth] != target[:depth]:
                    if target[:depth] in self.modules:
                        yield source[:depth], target[:depth], found
                    break
