//! Parses the state file that a shell writes after each command, and compares it with that of a new shell.
//!
//! The file holds the working directory, a NUL, and the output of `declare -px`.

use std::collections::BTreeMap;
use std::iter;

use tool_protocol::bash::{MAX_STATE_BYTES, ShellState};

/// Variables that bash maintains itself.
const AUTOMATIC_VARIABLES: [&str; 6] = ["_", "BASHOPTS", "OLDPWD", "PWD", "SHELLOPTS", "SHLVL"];
/// Longer than any path that `chdir` accepts.
const MAX_DIRECTORY_BYTES: usize = 4096;

/// A shell's working directory and exported variables.
#[derive(Default)]
pub struct Snapshot {
    directory: String,
    /// Maps each variable's name to the `declare` command that recreates it.
    declarations: BTreeMap<String, String>,
}

impl Snapshot {
    pub fn parse(content: &[u8]) -> Self {
        let content = String::from_utf8_lossy(content);
        let (directory, declarations) = content.split_once('\0').unwrap_or_default();
        let declarations = split_commands(declarations).filter_map(|command| {
            let name = command.strip_prefix("declare ")?.split([' ', '=']).nth(1)?;
            // `set -a` also exports the variables of `init.bash`.
            let is_internal = AUTOMATIC_VARIABLES.contains(&name) || matches!(name, "__rc" | "__exit_code");
            (!is_internal).then(|| (name.to_owned(), command.to_owned()))
        });
        Self { directory: directory.to_owned(), declarations: declarations.collect() }
    }

    /// Returns what differs from `baseline`. Only that is restored, so that a later Pod's own variables apply.
    pub fn compare_with(&self, baseline: &Self) -> ShellState {
        let changed =
            self.declarations.iter().filter(|&(name, command)| baseline.declarations.get(name) != Some(command));
        let removed = baseline.declarations.keys().filter(|&name| !self.declarations.contains_key(name));
        let commands =
            changed.map(|(_, command)| command.clone()).chain(removed.map(|name| format!("unset -v {name}")));
        let has_moved =
            self.directory != baseline.directory && (1..=MAX_DIRECTORY_BYTES).contains(&self.directory.len());
        let mut state = ShellState {
            directory: has_moved.then(|| self.directory.clone()),
            variable_commands: commands.collect(),
            ..ShellState::default()
        };
        state.variable_commands.sort_by_key(String::len);
        while state.count_bytes() > MAX_STATE_BYTES {
            state.variable_commands.pop();
            state.has_omitted_variables = true;
        }
        state
    }
}

/// Splits `script` at each newline outside `"..."` and `$'...'`. An unterminated last command is dropped.
fn split_commands(mut script: &str) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let mut open_quote = None;
        let mut bytes = script.bytes().enumerate();
        loop {
            let (offset, byte) = bytes.next()?;
            match (byte, open_quote) {
                (b'\\', _) => _ = bytes.next(),
                (b'"' | b'\'', None) => open_quote = Some(byte),
                (b'\n', None) => {
                    let command = &script[..offset];
                    script = &script[offset + 1..];
                    return Some(command);
                }
                (_, Some(quote)) if byte == quote => open_quote = None,
                _ => {}
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_from_the_baseline_are_kept() {
        let baseline = Snapshot::parse(b"/w\0declare -x GONE=\"1\"\ndeclare -x PWD=\"/w\"\ndeclare -x SAME=\"1\"\n");
        let changed = ["declare -x B=$'\\'\"\\n'", "declare -rx A=\"it's \\\"\ndeclare -x SAME=\\\\\""];
        let content =
            format!("/w/a\nb\0{}\ndeclare -x PWD=\"/\"\ndeclare -x SAME=\"1\"\ndeclare -x C=\"", changed.join("\n"));
        let state = Snapshot::parse(content.as_bytes()).compare_with(&baseline);
        assert_eq!(state.directory.as_deref(), Some("/w/a\nb"));
        assert_eq!(state.variable_commands, ["unset -v GONE", changed[0], changed[1]]);
        assert_eq!(baseline.compare_with(&baseline), ShellState::default());
    }

    #[test]
    fn the_largest_variables_are_omitted_to_fit_the_limit() {
        let content = format!("/\0declare -x A=\"{}\"\ndeclare -x B=\"1\"\n", "x".repeat(MAX_STATE_BYTES));
        let state = Snapshot::parse(content.as_bytes()).compare_with(&Snapshot::default());
        assert_eq!(state.variable_commands, ["declare -x B=\"1\""]);
        assert!(state.has_omitted_variables);
    }
}
