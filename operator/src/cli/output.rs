//! Terminal output. Part of the text comes from agents and servers, so control characters are always escaped.

use std::io::{self, Write};

use comfy_table::{Table, presets};
use jiff::Timestamp;
use runner_protocol::escape_unprintable;
use serde::Serialize;

/// The number of spaces between columns, as in kubectl's tables.
const COLUMN_GAP: u16 = 3;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OutputFormat {
    Text,
    Json,
}

pub fn print_line(line: impl AsRef<str>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escape_unprintable(line.as_ref()))
}

pub fn print_warning(message: impl AsRef<str>) {
    writeln!(io::stderr(), "warning: {}", escape_unprintable(message.as_ref())).ok();
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", format_table(header, rows))
}

/// Formats left-aligned columns without borders, as kubectl does.
fn format_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape_unprintable(&cell).into_owned())));
    for column in table.column_iter_mut() {
        column.set_padding((0, COLUMN_GAP));
    }
    table.trim_fmt()
}

/// Formats an error and its sources on one line. A source that the previous message already quotes is omitted.
pub fn format_error(error: &anyhow::Error) -> String {
    let mut messages: Vec<String> = Vec::new();
    for source in error.chain() {
        if let Some(kube::Error::Api(status)) = source.downcast_ref() {
            // kube's own message continues with a dump of the whole response.
            messages.push(status.message.clone());
            break;
        }
        let message = source.to_string();
        if messages.last().is_none_or(|previous| !previous.contains(&message)) {
            messages.push(message);
        }
    }
    escape_unprintable(&messages.join(": ")).into_owned()
}

/// Formats the time that has passed `since`, in the largest unit that gives a number of at least 2.
pub fn format_age(since: Timestamp) -> String {
    let seconds = Timestamp::now().duration_since(since).as_secs().max(0);
    let units = [("d", 86_400), ("h", 3600), ("m", 60)];
    let (suffix, unit_seconds) = units.into_iter().find(|(_, length)| seconds >= 2 * length).unwrap_or(("s", 1));
    format!("{}{suffix}", seconds / unit_seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_escape_sequence_in_an_error_is_escaped() {
        assert_eq!(format_error(&anyhow::anyhow!("\u{1b}[2J\u{9b}é\n")), r"\u{1b}[2J\u{9b}é\n");
    }

    #[test]
    fn a_table_has_aligned_columns_and_one_line_for_each_row() {
        let rows = [["default", "", "a\nb"], ["é", "pod-1", ""]].map(|row| row.map(String::from));
        let expected = ["NAME      POD     REASON", r"default           a\nb", "é         pod-1"];
        assert_eq!(format_table(["NAME", "POD", "REASON"], rows), expected.join("\n"));
    }
}
