//! What other sessions changed in one memory, and whether the agent has seen it. Nothing here does I/O.
//!
//! The runner cannot trace what a command reads, and a read by `wc` or `sed` shows the agent nothing. So both questions
//! are answered from text: a change is *seen* once a tool's output has contained it, and a command's write *keeps* a
//! change if the new content still has it. A sample of the changed lines stands for the whole change.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tool_protocol::ThreadId;

use super::indexed_text::IndexedText;
use super::version::ShortHash;

/// One download samples at most this many added lines, and this many removed lines.
const MAX_SAMPLED_LINES: usize = 6;
const MAX_TRACKED_LINES: usize = 16;
const MAX_EXCERPT_BYTES: usize = 48;
/// A shorter excerpt is likely to appear in an unrelated output.
const MIN_DISTINCTIVE_BYTES: usize = 16;
/// Bounds the search for the line that a changed line replaced.
const MAX_COMPARED_LINES: usize = 64;

/// `count` is how often the line with `hash` occurs after the change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LineChange {
    Added {
        hash: ShortHash,
        count: usize,
    },
    Removed {
        hash: ShortHash,
        count: usize,
    },
    /// The previous text is not available, or differs only in the order of its lines or in whitespace.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ChangedLine {
    change: LineChange,
    /// A part of the current text: of the line itself, or of the line that follows a removed one.
    excerpt: String,
    /// The previous text did not contain `excerpt`.
    is_excerpt_new: bool,
    seen_by: Vec<ThreadId>,
}

impl ChangedLine {
    fn is_seen_by_all(&self, threads: &[ThreadId]) -> bool {
        threads.iter().all(|thread| self.seen_by.contains(thread))
    }

    fn is_reverted_in(&self, line_counts: &HashMap<ShortHash, usize>) -> bool {
        matches!(self.change, LineChange::Removed { hash, count } if line_counts.get(&hash) > Some(&count))
    }

    fn is_shown_by(&self, shown: &ShownOutput<'_>) -> bool {
        let excerpt = self.excerpt.as_str();
        let is_distinctive = excerpt.len() >= MIN_DISTINCTIVE_BYTES;
        let is_output_line = || {
            let mut prefixes = shown.output.as_str().lines().filter_map(|line| line.trim().strip_suffix(excerpt));
            prefixes.any(|prefix| prefix.is_empty() || prefix.ends_with([':', '\t']))
        };
        let is_from_file = || match shown.reference {
            FileReference::Explicit => true,
            FileReference::Possible => is_distinctive || is_output_line(),
            FileReference::Absent => is_distinctive && self.is_excerpt_new,
        };
        (self.is_excerpt_new || shown.order == CallOrder::AfterDownload)
            && shown.output.contains(excerpt)
            && is_from_file()
    }
}

/// How a tool call refers to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileReference {
    /// The call's input names the file.
    Explicit,
    /// The input has a wildcard or names the store, or the output names the file.
    Possible,
    Absent,
}

/// When a call started, relative to the last download of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallOrder {
    /// The call may have read the previous text.
    BeforeDownload,
    AfterDownload,
}

/// The output of one call, as evidence about one file.
pub struct ShownOutput<'a> {
    pub thread: &'a ThreadId,
    pub output: &'a IndexedText,
    pub reference: FileReference,
    pub order: CallOrder,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RemoteChanges {
    lines: Vec<ChangedLine>,
    /// The length and the hash of the current text, by which an append is recognized. `None` if there are no `lines`.
    text_id: Option<(usize, ShortHash)>,
}

impl RemoteChanges {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn are_seen_by_all(&self, threads: &[ThreadId]) -> bool {
        self.lines.iter().all(|line| line.is_seen_by_all(threads))
    }

    pub fn are_seen_by_any_thread(&self) -> bool {
        self.lines.iter().all(|line| !line.seen_by.is_empty())
    }

    /// Whether `text`, which a command of one of `threads` wrote, has every change that one of them has not seen.
    pub fn are_kept_by(&self, text: &str, threads: &[ThreadId]) -> bool {
        if self.are_seen_by_all(threads) {
            return true;
        }
        let is_append = self.text_id.is_some_and(|(length, hash)| {
            text.as_bytes().get(..length).is_some_and(|prefix| ShortHash::from_content(prefix) == hash)
        });
        let line_counts = count_line_hashes(text);
        self.lines.iter().filter(|line| !line.is_seen_by_all(threads)).all(|line| match line.change {
            LineChange::Added { hash, count } => is_append || line_counts.get(&hash) >= Some(&count),
            LineChange::Removed { .. } => !line.is_reverted_in(&line_counts) && text.contains(&line.excerpt),
            LineChange::Unknown => is_append,
        })
    }

    /// Whether [`mark_seen`](Self::mark_seen) would change anything.
    pub fn are_shown_by(&self, shown: &ShownOutput<'_>) -> bool {
        self.lines.iter().any(|line| !line.seen_by.contains(shown.thread) && line.is_shown_by(shown))
    }

    pub fn mark_seen(&mut self, shown: &ShownOutput<'_>) {
        for line in &mut self.lines {
            if !line.seen_by.contains(shown.thread) && line.is_shown_by(shown) {
                line.seen_by.push(shown.thread.clone());
            }
        }
    }

    /// Records that another session replaced `previous_text`, which is `None` if it is not available, with `text`.
    pub fn add_download(&mut self, previous_text: Option<&str>, text: &str) {
        self.remove_obsolete_lines(text);
        let new_lines = previous_text.map(|previous_text| diff_lines(previous_text, text));
        let new_lines = new_lines.filter(|lines| !lines.is_empty() || previous_text == Some(text));
        self.append_lines(new_lines.unwrap_or_else(|| sample_whole_text(text)), text);
    }

    /// Records that other sessions restored `text`, which is the version that the agent saw last.
    pub fn add_revert(&mut self, text: &str) {
        self.lines.retain(|line| !line.seen_by.is_empty());
        self.add_own_write(text);
    }

    /// Records that this session replaced the text with `text`. A change that nobody has seen stays unseen, because a
    /// later write may still be based on what the agent read before it.
    pub fn add_own_write(&mut self, text: &str) {
        let has_lost_unseen_line = self.remove_obsolete_lines(text);
        self.append_lines(if has_lost_unseen_line { sample_whole_text(text) } else { Vec::new() }, text);
    }

    /// Removes the lines that no output of `text` could show. Returns whether one of them was seen by no thread.
    fn remove_obsolete_lines(&mut self, text: &str) -> bool {
        if self.lines.is_empty() {
            return false;
        }
        let line_counts = count_line_hashes(text);
        let is_obsolete = |line: &mut ChangedLine| !text.contains(&line.excerpt) || line.is_reverted_in(&line_counts);
        self.lines.extract_if(.., is_obsolete).filter(|line| line.seen_by.is_empty()).count() > 0
    }

    fn append_lines(&mut self, new_lines: Vec<ChangedLine>, text: &str) {
        let capacity = MAX_TRACKED_LINES - new_lines.len();
        if self.lines.len() > capacity {
            self.lines.sort_by_key(|line| line.seen_by.len());
            self.lines.truncate(capacity);
        }
        self.lines.extend(new_lines);
        self.text_id = (!self.lines.is_empty()).then(|| (text.len(), ShortHash::from_content(text)));
    }
}

/// Iterates over the lines that are not blank, without their surrounding whitespace.
fn split_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty())
}

fn count_occurrences<T: Eq + std::hash::Hash>(items: impl Iterator<Item = T>) -> HashMap<T, usize> {
    let mut counts = HashMap::new();
    for item in items {
        *counts.entry(item).or_default() += 1;
    }
    counts
}

fn count_line_hashes(text: &str) -> HashMap<ShortHash, usize> {
    count_occurrences(split_lines(text).map(ShortHash::from_content))
}

fn diff_lines(previous_text: &str, text: &str) -> Vec<ChangedLine> {
    let (old_lines, new_lines) = (Vec::from_iter(split_lines(previous_text)), Vec::from_iter(split_lines(text)));
    let old_counts = count_occurrences(old_lines.iter().copied());
    let new_counts = count_occurrences(new_lines.iter().copied());
    let is_removed = |line: &str| old_counts.get(line) > new_counts.get(line);
    let added_lines: Vec<_> =
        new_lines.iter().copied().filter(|line| new_counts.get(*line) > old_counts.get(*line)).collect();
    let removed_indices: Vec<_> = (0..old_lines.len()).filter(|index| is_removed(old_lines[*index])).collect();

    let build_line = |change, visible_line: &str| {
        let replaced_lines = removed_indices.iter().take(MAX_COMPARED_LINES).map(|index| old_lines[*index]);
        let difference_offset = replaced_lines.map(|line| count_common_prefix_bytes(line, visible_line)).max();
        let excerpt = extract_excerpt(visible_line, difference_offset.unwrap_or(0));
        ChangedLine { change, is_excerpt_new: !previous_text.contains(&excerpt), excerpt, seen_by: Vec::new() }
    };
    let added = sample_evenly(&added_lines).map(|line| {
        build_line(LineChange::Added { hash: ShortHash::from_content(line), count: new_counts[line] }, line)
    });
    let removed = sample_evenly(&removed_indices).map(|index| {
        let line = old_lines[index];
        let kept_predecessor = old_lines[..index].iter().rfind(|line| !is_removed(line));
        let predecessor_index = kept_predecessor.and_then(|kept| new_lines.iter().position(|line| line == kept));
        let successor = new_lines.get(predecessor_index.map_or(0, |index| index + 1)).or(new_lines.last());
        let count = new_counts.get(line).copied().unwrap_or(0);
        build_line(LineChange::Removed { hash: ShortHash::from_content(line), count }, successor.copied().unwrap_or(""))
    });
    added.chain(removed).collect()
}

/// Returns at least one line, which for a blank `text` has an empty excerpt.
fn sample_whole_text(text: &str) -> Vec<ChangedLine> {
    let mut lines = Vec::from_iter(split_lines(text));
    if lines.is_empty() {
        lines.push("");
    }
    let build_line = |line| ChangedLine {
        change: LineChange::Unknown,
        excerpt: extract_excerpt(line, 0),
        is_excerpt_new: false,
        seen_by: Vec::new(),
    };
    sample_evenly(&lines).map(build_line).collect()
}

/// Yields at most [`MAX_SAMPLED_LINES`] items, including the first and the last.
fn sample_evenly<T: Copy>(items: &[T]) -> impl Iterator<Item = T> {
    let sample_count = items.len().min(MAX_SAMPLED_LINES);
    (0..sample_count).map(move |index| items[index * (items.len() - 1) / (sample_count - 1).max(1)])
}

fn count_common_prefix_bytes(left: &str, right: &str) -> usize {
    left.bytes().zip(right.bytes()).take_while(|(left, right)| left == right).count()
}

/// Returns the part of `line` around the byte at `offset`.
fn extract_excerpt(line: &str, offset: usize) -> String {
    let start = offset.saturating_sub(MAX_EXCERPT_BYTES / 2).min(line.len().saturating_sub(MAX_EXCERPT_BYTES));
    line[line.ceil_char_boundary(start)..line.floor_char_boundary(start + MAX_EXCERPT_BYTES)].to_owned()
}

#[cfg(test)]
mod tests {
    use super::CallOrder::{AfterDownload, BeforeDownload};
    use super::FileReference::{Absent, Explicit, Possible};
    use super::*;

    const PRIMARY_THREAD: &[ThreadId] = &[None];

    fn download(previous_text: Option<&str>, text: &str) -> RemoteChanges {
        let mut changes = RemoteChanges::default();
        changes.add_download(previous_text, text);
        changes
    }

    fn show_file(changes: &mut RemoteChanges, output: &str) {
        let output = &IndexedText::new(output);
        changes.mark_seen(&ShownOutput { thread: &None, output, reference: Explicit, order: AfterDownload });
    }

    #[test]
    fn write_keeps_an_unseen_change_only_if_it_is_based_on_the_downloaded_text() {
        // The previous text, the downloaded text, the written text, and whether that keeps the change.
        let cases = [
            (Some("a\n"), "a\nb\n", "a\nc\n", false),
            (Some("a\n"), "a\nb\n", "a\nb\nc\n", true),
            (Some("a\n"), "a\nb\n", "A\nb\n", true),
            (Some("a\n"), "a\nb\n", "", false),
            (Some("a\n"), "a\na\n", "a\nc\n", false),
            (Some("old"), "new", "new and more", true),
            (Some("old"), "new", "old and more", false),
            (Some("a\nb\n"), "a\n", "a\nb\nc\n", false),
            (Some("a\nb\n"), "a\n", "a\nc\n", true),
            (Some("a\nb\n"), "a\n", "c\n", false),
            (Some("a\nb\n"), "b\na\n", "a\nb\nc\n", false),
            (Some(""), "a\n", "b\n", false),
            (Some(""), "", "b\n", true),
            (None, "a\nb\n", "a\nb\nc\n", true),
            (None, "a\nb\n", "a\nc\nb\n", false),
        ];
        for case @ (previous_text, text, written_text, expected) in cases {
            let mut changes = download(previous_text, text);
            assert_eq!(changes.are_kept_by(written_text, PRIMARY_THREAD), expected, "{case:?}");
            show_file(&mut changes, text);
            assert!(changes.are_kept_by(written_text, PRIMARY_THREAD), "{case:?}");
            assert_eq!(changes.are_kept_by(written_text, &[None, Some("other".into())]), expected, "{case:?}");
        }
    }

    #[test]
    fn output_shows_a_change_only_if_it_can_be_attributed_to_the_downloaded_file() {
        let long_line = "a line that no other file has";
        // The downloaded text, which replaced "a\nb", then the call, and whether it shows the change.
        let cases = [
            ("a\nb\n1", "a\nb\n1next file", Explicit, AfterDownload, true),
            ("a\nb\n1", "a\nb", Explicit, AfterDownload, false),
            ("a\nb\n1", "notes.md:3:1", Possible, AfterDownload, true),
            ("a\nb\n1", "total 12", Possible, AfterDownload, false),
            ("a\nb\n1", "1", Absent, AfterDownload, false),
            ("a\nb\n1", "a\nb\n1", Explicit, BeforeDownload, true),
            (long_line, long_line, Absent, BeforeDownload, true),
            ("a", "a", Explicit, AfterDownload, true),
            ("a", "a\nb", Explicit, BeforeDownload, false),
        ];
        for case @ (text, output, reference, order, expected) in cases {
            let mut changes = download(Some("a\nb"), text);
            changes.mark_seen(&ShownOutput { thread: &None, output: &IndexedText::new(output), reference, order });
            assert_eq!(changes.are_seen_by_all(PRIMARY_THREAD), expected, "{case:?}");
        }
    }

    #[test]
    fn change_in_a_long_line_is_not_shown_by_the_previous_text() {
        let [previous_text, text] = ["old", "new"].map(|word| format!("{0} {word} {0}", "é".repeat(100)));
        let mut changes = download(Some(&previous_text), &text);
        show_file(&mut changes, &previous_text);
        assert!(!changes.are_seen_by_any_thread());
        show_file(&mut changes, &text);
        assert!(changes.are_seen_by_all(PRIMARY_THREAD));
    }

    #[test]
    fn large_changes_take_bounded_space_and_can_be_read_in_parts() {
        let build_text = |round| (0..500).map(|index| format!("line {index}/{round}.\n")).collect::<String>();
        let (mut changes, mut text) = (RemoteChanges::default(), String::new());
        for round in 0..10 {
            let previous_text = text.clone();
            text += &build_text(round);
            changes.add_download(Some(&previous_text), &text);
            assert!(changes.lines.len() <= MAX_TRACKED_LINES);
        }
        let (first_part, second_part) = text.split_at(text.len() - build_text(9).len());
        show_file(&mut changes, second_part);
        assert!(!changes.are_seen_by_all(PRIMARY_THREAD));
        show_file(&mut changes, first_part);
        assert!(changes.are_seen_by_all(PRIMARY_THREAD));
    }

    #[test]
    fn own_write_leaves_a_change_unseen() {
        for own_text in ["a\nb\nc\n", "a\nB\n"] {
            let mut changes = download(Some("a\n"), "a\nb\n");
            changes.add_own_write(own_text);
            assert!(!changes.are_kept_by("a\nc\n", PRIMARY_THREAD), "{own_text}");
            show_file(&mut changes, own_text);
            assert!(changes.are_seen_by_all(PRIMARY_THREAD), "{own_text}");
        }
    }
}
