//! Opens the assignment and report files that the first release wrote.

use std::{fs, path::Path};

use runner_protocol::{Assignment, Outcome, ProblemReason, Report};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// Deserializes a fixture, and asserts that serializing it again loses and changes nothing.
fn open_fixture<T: DeserializeOwned + Serialize>(file_name: &str) -> T {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/format-1").join(file_name);
    let json = fs::read(path).unwrap();
    let value = serde_json::from_slice(&json).unwrap();
    assert_eq!(serde_json::to_value(&value).unwrap(), serde_json::from_slice::<Value>(&json).unwrap(), "{file_name}");
    value
}

#[test]
fn the_assignment_opens_whole() {
    let assignment: Assignment = open_fixture("assignment.json");
    assert_eq!(assignment.run, 1);
}

#[test]
fn the_reports_open_whole() {
    let idle: Report = open_fixture("report-idle.json");
    assert_eq!((idle.outcome, idle.problems), (Outcome::Idle, Vec::new()));

    let with_problems: Report = open_fixture("report-problems.json");
    let reasons: Vec<_> = with_problems.problems.into_iter().map(|problem| problem.reason).collect();
    assert_eq!(reasons, [ProblemReason::AfterRunHookFailed]);
}
