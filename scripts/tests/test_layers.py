"""The layer check fails on each kind of violation. Each test edits a skeleton workspace that satisfies rules.toml."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RULES = tomllib.loads((ROOT / "scripts/layers/rules.toml").read_text())
OPERATOR = "sandbox-operator"
PLANNER = "crate::controllers::environment::planner"


class Workspace:
    """A Cargo workspace with an empty crate or module for each one that the rules name."""

    def __init__(self, directory):
        self.directory = directory
        members = list(RULES["forbidden_dependencies"])
        directory.mkdir()
        (directory / "Cargo.toml").write_text(f'[workspace]\nresolver = "3"\nmembers = {members}\n')
        for package in members:
            create_package(directory / package)
        for package, layers_by_parent in RULES["layers"].items():
            for parent, layers in layers_by_parent.items():
                for name in (name for layer in layers for name in layer):
                    self.add_source(f"{parent}::{name}", "", package)
        for module in RULES["decisions"]["modules"]:
            self.add_source(module, "")

    def add_source(self, module, source, package=OPERATOR):
        """Appends `source` to the module's file, and declares the module if it is new."""
        parent, _, name = module.rpartition("::")
        relative_path = module.removeprefix("crate::").replace("::", "/") if parent else "lib"
        file = self.directory / package / "src" / f"{relative_path}.rs"
        if not file.exists():
            self.add_source(parent, f"pub mod {name};", package)
            file.parent.mkdir(exist_ok=True)
        append_text(file, source)

    def check(self):
        """Returns the check's error output, which is empty if and only if the check passed."""
        command = ["cargo", "metadata", "--offline", "--format-version", "1"]
        metadata = subprocess.run(command, cwd=self.directory, stdout=subprocess.PIPE, check=True).stdout
        result = subprocess.run([sys.executable, "-m", "scripts.layers"], cwd=ROOT, input=metadata, capture_output=True)
        errors = result.stderr.decode()
        assert result.returncode == (1 if errors else 0)
        assert "Traceback" not in errors
        return errors


def append_text(file, text):
    with file.open("a") as stream:
        stream.write(f"{text}\n" if text else "")


def create_package(directory):
    (directory / "src").mkdir(parents=True)
    (directory / "src/lib.rs").touch()
    (directory / "Cargo.toml").write_text(f'[package]\nname = "{directory.name}"\nedition = "2024"\n')


def add_dependency(package_directory, dependency_directory, table="dependencies"):
    entry = f'[{table}.{dependency_directory.name}]\npath = "{dependency_directory}"'
    append_text(package_directory / "Cargo.toml", entry)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace")


def test_accepts_imports_that_point_down(workspace):
    workspace.add_source("crate::cache", "use crate::{crd::Session, error::{self, RequestError}};")
    assert workspace.check() == ""


@pytest.mark.parametrize(
    "source",
    [
        "use crate::cache::Store;",
        "use crate::{crd::Session, cache::{views::{self, PodView}, Store as Objects}};",
        "use crate::cache::*;",
        "use super::cache;",
        "fn build() { crate::cache::Store::new(); }",
        "fn build<'a>(quote: &'a str) -> char { super::cache::get('\"'); '\\'' }",
        "mod inline { use super::super::cache::Store; }",
        '#[serde(with = "crate::cache::format")] struct Config;',
        "use crate::ReExportedStore;",
        "use crate::GlobItem;",
        "use super::*; fn build(item: GlobItem) {}",
        "use crate as root; fn build() { root::cache::get(); }",
        "#[cfg(test)] use std::{fs, io}; use crate::cache::Store;",
        "struct Pod { #[cfg(test)] count: u32, store: crate::cache::Store }",
    ],
)
def test_rejects_an_import_that_points_up(workspace, source):
    workspace.add_source("crate", "pub use cache::Store as ReExportedStore; pub use cache::*;")
    workspace.add_source("crate::cache", "pub struct Store; pub struct GlobItem;")
    workspace.add_source("crate::builders", f"\n{source}")
    errors = workspace.check()
    assert "builders.rs:2: uses crate::cache" in errors
    assert "cache is in a higher layer than builders" in errors


@pytest.mark.parametrize(
    "source",
    [
        "/// See [`crate::cache::Store`].\nstruct Pod;",
        "/* outer /* nested */ use crate::cache::Store; */",
        'const TEXT: &str = "use crate::cache::Store; \\" crate::cache";',
        'const TEXT: &str = r#"" use crate::cache::Store; "#;',
        "#[cfg(test)] mod tests { use crate::cache::Store; }",
        "#[cfg(test)] fn build() -> Result<Pod, crate::cache::Error> { crate::cache::get() }",
        "use super::*; fn build(cache: u32) -> impl Sized + use<> { cache }",
    ],
)
def test_ignores_comments_strings_variables_and_test_code(workspace, source):
    workspace.add_source("crate::builders", source)
    assert workspace.check() == ""


def test_rejects_an_upward_import_between_nested_layers(workspace):
    workspace.add_source("crate::controllers::session", "use super::environment::Reconciler;")
    assert "environment is in a higher layer than session" in workspace.check()


def test_rejects_a_forbidden_import_of_a_lower_layer(workspace):
    workspace.add_source("crate::cli::status", "use crate::context::Context;")
    assert "status.rs:1: uses crate::context::Context, but the kubectl plugin" in workspace.check()


def test_only_the_runners_cli_may_import_the_tool_server(workspace):
    workspace.add_source("crate::cli", "use tool_server::serve_tools;", "sandbox-runner")
    assert workspace.check() == ""
    workspace.add_source("crate::session", "use tool_server::serve_tools;", "sandbox-runner")
    assert "session.rs:1: uses tool_server::serve_tools" in workspace.check()


def test_rejects_a_module_without_a_layer(workspace):
    workspace.add_source("crate::utilities", "")
    assert "module utilities has no layer" in workspace.check()


def test_rejects_a_rule_for_a_module_that_does_not_exist(workspace):
    file = workspace.directory / OPERATOR / "src/controllers/environment.rs"
    file.write_text(file.read_text().replace("pub mod planner;", ""))
    assert f"rules.toml names {PLANNER}, which does not exist" in workspace.check()


@pytest.mark.parametrize("parent", ["crate", "crate::state::queue"])
def test_rejects_a_cycle_between_siblings_at_any_depth(workspace, parent):
    package = "agents-simulator"
    workspace.add_source(f"{parent}::first", "use super::second::Second; pub struct First;", package)
    workspace.add_source(f"{parent}::second::child", f"fn get() -> {parent}::third::Third {{}}", package)
    workspace.add_source(f"{parent}::third", "", package)
    assert workspace.check() == ""

    workspace.add_source(parent, "pub use self::first::First;", package)
    workspace.add_source(f"{parent}::third", "use super::First;", package)
    assert f"import cycle in {parent}: first -> second -> third -> first" in workspace.check()


def test_rejects_a_direct_dependency(workspace):
    add_dependency(workspace.directory / "agents-simulator", workspace.directory / "agents-api")
    assert "agents-simulator must not depend on agents-api" in workspace.check()


def test_rejects_a_transitive_dependency(workspace, tmp_path):
    create_package(tmp_path / "adapter")
    create_package(tmp_path / "kube")
    add_dependency(workspace.directory / "runner-protocol", tmp_path / "adapter")
    assert workspace.check() == ""
    add_dependency(tmp_path / "adapter", tmp_path / "kube")
    assert "runner-protocol must not depend on kube: runner-protocol -> adapter -> kube" in workspace.check()


def test_accepts_a_dev_dependency(workspace):
    add_dependency(workspace.directory / "agents-api", workspace.directory / "agents-simulator", "dev-dependencies")
    assert workspace.check() == ""


@pytest.mark.parametrize(
    "source",
    [
        "use tokio::time::Instant; fn plan() { Instant::now(); }",
        "use jiff::Timestamp as Time; fn plan() { start.unwrap_or_else(Time::now); }",
        "use crate::clock::Now; fn plan() { Now::read(); }",
        "fn plan() { started_at.elapsed(); }",
        "use std::sync::{Arc, Mutex};",
        "use std::sync; struct State(sync::RwLock<u32>);",
        "use tokio::sync::Notify;",
        "fn plan() { state.lock(); }",
        'fn plan() { std::fs::read("file"); }',
        'fn plan() { println!("planning"); }',
        "async fn plan() {}",
        "use kube::Api;",
        "use crate::context::Context;",
    ],
)
def test_rejects_a_clock_a_lock_or_io_in_a_decision_module(workspace, source):
    workspace.add_source("crate::controllers::environment::reconciler", source)
    assert workspace.check() == ""
    workspace.add_source(f"{PLANNER}::child", source)
    errors = workspace.check()
    assert "planner/child.rs:1: uses" in errors
    assert "a decision module must not use a clock, a lock or I/O" in errors


def test_accepts_time_values_in_a_decision_module(workspace):
    source = "use std::sync::Arc; use tokio::time::{Duration, Instant}; fn plan(now: Instant) { inputs.now; }"
    workspace.add_source(PLANNER, source)
    assert workspace.check() == ""
