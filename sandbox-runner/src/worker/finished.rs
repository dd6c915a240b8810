//! The result of handling a work item, and its conversion to a supervisor's report.

use runner_protocol::{Problem, Report};

use crate::session::ExitReason;

// The limits are in bytes of JSON. The kubelet divides 12 KiB of termination messages among a Pod's containers, and a
// report that it truncates cannot be parsed.
const MAX_EXIT_MESSAGE_BYTES: usize = 600;
const MAX_PROBLEM_MESSAGE_BYTES: usize = 400;
/// For the messages of all problems together.
const MAX_TOTAL_PROBLEM_BYTES: usize = 1200;

/// The result of handling one work item.
#[derive(Clone, Debug)]
pub struct Finished {
    /// Why the run ended.
    pub ending: ExitReason,
    /// The API confirmed that the work item is stopped.
    pub stopped: bool,
    /// No tool call that may have started is still open.
    pub clean: bool,
    /// At least one tool call was executed.
    pub ran_tools: bool,
    /// Failures that did not end the run.
    pub problems: Vec<Problem>,
}

impl Finished {
    /// The result for a work item whose session was not read, so nothing is known about its calls.
    pub(crate) fn unserved(ending: ExitReason) -> Self {
        Self { ending, stopped: false, clean: false, ran_tools: false, problems: Vec::new() }
    }

    pub(crate) fn into_report(self) -> Report {
        let Self { ending, stopped, clean, ran_tools, mut problems } = self;
        let max_problem_bytes = MAX_PROBLEM_MESSAGE_BYTES.min(MAX_TOTAL_PROBLEM_BYTES / problems.len().max(1));
        for problem in &mut problems {
            problem.message = truncate_message(&problem.message, max_problem_bytes);
        }
        let message = truncate_message(&ending.message, MAX_EXIT_MESSAGE_BYTES);
        Report { outcome: ending.outcome, stopped, clean, ran_tools, message, problems }
    }
}

/// Replaces control characters with spaces, and truncates `message` to `max_json_bytes` of JSON string content.
fn truncate_message(message: &str, max_json_bytes: usize) -> String {
    let mut json_byte_count = 0;
    message
        .chars()
        .map(|character| if character.is_control() { ' ' } else { character })
        .take_while(|character| {
            let needs_backslash = matches!(character, '"' | '\\');
            json_byte_count += character.len_utf8() + usize::from(needs_backslash);
            json_byte_count <= max_json_bytes
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use runner_protocol::ProblemReason;

    use super::*;

    #[test]
    fn the_longest_report_fits_the_termination_message_in_a_pod_with_five_containers() {
        let message = "\0\"\\😀".repeat(1000);
        for problem_count in [3, 8] {
            let problem = Problem { reason: ProblemReason::AfterRunHookFailed, message: message.clone() };
            let finished = Finished::unserved(ExitReason::failed(message.clone()));
            let report = Finished { problems: vec![problem; problem_count], ..finished }.into_report();
            assert!((1800..=(12 << 10) / 5).contains(&serde_json::to_vec(&report).unwrap().len()));
        }
    }
}
