//! The `grep` tool, built on ripgrep's search engine.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use grep_matcher::Matcher;
use grep_regex::RegexMatcher;
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, sinks};
use rustix::fs::FileType;
use tokio_util::sync::CancellationToken;
use tool_protocol::ToolOutput;
use tool_protocol::input::ToolInput;

use super::directory::{Directory, Entry};
use super::error::{FileToolError, IoResultExt};
use super::ignore_rules::{IgnoreRules, is_version_control_name};
use super::regex::{SearchPattern, ThreadMatchers};
use super::roots::{ResolvedPath, Roots, is_own_process_directory};
use super::search::{NO_MATCHES, format_path, get_search_path};
use super::walk::{Visitor, WalkAction, walk_tree};
use crate::output::append_note;

const MAX_OUTPUT_BYTES: usize = 102_400;
/// A longer line is shortened to this many bytes around its first match.
const MAX_EXCERPT_BYTES: usize = 2000;
/// A line must fit in memory to be searched.
const MAX_LINE_BYTES: usize = 16 << 20;
/// A file that is smaller than this buffer is read whole and searched as a slice.
const READ_BUFFER_BYTES: usize = 64 << 10;
/// A walk from `/` skips these. Their files are generated, and a read can return less than there is.
const KERNEL_DIRECTORIES: [&str; 2] = ["/proc", "/sys"];

/// The output for one file. Sorts by path.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FileMatches {
    path: PathBuf,
    /// One line for each matching line, in the form `path:line number:text`.
    output: String,
}

/// What a search, or one of its threads, has found.
#[derive(Default)]
struct Findings {
    matches: Vec<FileMatches>,
    /// The number of files and directories that ignore files excluded.
    ignored_count: usize,
    /// The first of those in path order, relative to the directory where the walk started.
    first_ignored_path: Option<PathBuf>,
}

impl Findings {
    fn merge(mut self, other: Self) -> Self {
        self.matches.extend(other.matches);
        self.ignored_count += other.ignored_count;
        self.first_ignored_path = self.first_ignored_path.into_iter().chain(other.first_ignored_path).min();
        self
    }
}

pub fn run_grep(roots: &Roots, input: &ToolInput, cancel: &CancellationToken) -> Result<ToolOutput, FileToolError> {
    let pattern = SearchPattern::compile(input.get_required("pattern")?)?;
    let path = get_search_path(input)?;
    let start = roots.resolve_path(path).with_path(path)?;
    let findings = search_path(&start, &pattern, cancel).with_path(path)?;
    pattern.into_result()?;
    Ok(ToolOutput::text(format_findings(findings, &start.display_path)))
}

fn search_path(start: &ResolvedPath, pattern: &SearchPattern<'_>, cancel: &CancellationToken) -> io::Result<Findings> {
    let output_bytes = AtomicUsize::new(0);
    let create_searcher = |binary_detection| FileSearcher {
        matchers: ThreadMatchers::new(pattern),
        searcher: SearcherBuilder::new().heap_limit(Some(MAX_LINE_BYTES)).binary_detection(binary_detection).build(),
        buffer: vec![0; READ_BUFFER_BYTES],
        is_short_read_final: !KERNEL_DIRECTORIES.iter().any(|directory| start.real_path.starts_with(directory)),
        output_bytes: &output_bytes,
        cancel,
    };
    if !start.root.is_dir(&start.relative_path) {
        let (file, _) = start.open_regular_file()?;
        // A file that the call names explicitly is searched even if it is binary.
        let file_matches = create_searcher(BinaryDetection::none()).search_file(file, || start.display_path.clone());
        return Ok(Findings { matches: Vec::from_iter(file_matches), ..Findings::default() });
    }

    let mut directory = Directory::open(&start.root, &start.relative_path)?;
    directory.entries.retain(|entry| !entry.is_directory() || !is_kernel_directory(&start.real_path, entry));
    let (rules, rooted_base_path) = IgnoreRules::load_for_walk(start, &directory);
    let visitors = walk_tree(directory, rules, cancel, || GrepVisitor {
        display_base_path: &start.display_path,
        rooted_base_path: &rooted_base_path,
        entry_path: PathBuf::new(),
        searcher: create_searcher(BinaryDetection::quit(b'\0')),
        findings: Findings::default(),
    });
    Ok(visitors.into_iter().map(|visitor| visitor.findings).fold(Findings::default(), Findings::merge))
}

/// Whether `entry`, which is in `parent`, is one of [`KERNEL_DIRECTORIES`] or the tool server's own part of one.
fn is_kernel_directory(parent: &Path, entry: &Entry) -> bool {
    let path = parent.join(entry.file_name());
    KERNEL_DIRECTORIES.iter().any(|directory| path == Path::new(directory)) || is_own_process_directory(&path)
}

fn format_findings(findings: Findings, base_path: &Path) -> String {
    let Findings { mut matches, ignored_count, first_ignored_path } = findings;
    matches.sort_unstable();
    let mut text: String = matches.into_iter().map(|file_matches| file_matches.output).collect();
    if text.is_empty() {
        text.push_str(NO_MATCHES);
        if let Some(path) = first_ignored_path {
            let example = format_path(&base_path.join(path));
            let note = format!(
                "{ignored_count} ignored path(s) were not searched, such as {example}. \
                 Use grep -r in bash to search them."
            );
            append_note(&mut text, note);
        }
    } else if text.len() > MAX_OUTPUT_BYTES {
        let last_newline_offset = memchr::memrchr(b'\n', &text.as_bytes()[..MAX_OUTPUT_BYTES]);
        text.truncate(last_newline_offset.unwrap_or(0));
        text.push_str(&format!("\n[output truncated at {MAX_OUTPUT_BYTES} bytes]"));
    } else {
        // Removes the trailing newline.
        text.pop();
    }
    text
}

struct GrepVisitor<'a> {
    /// The directory where the walk started, as the agent names it.
    display_base_path: &'a Path,
    /// The same directory with its root as `/`. Ignore rules are matched against paths in this form.
    rooted_base_path: &'a Path,
    /// The rooted path of the current entry. It is reused to avoid an allocation for each entry.
    entry_path: PathBuf,
    searcher: FileSearcher<'a>,
    findings: Findings,
}

impl Visitor for GrepVisitor<'_> {
    type Scope = IgnoreRules;

    fn enter_directory(&mut self, parent_rules: &IgnoreRules, directory: &Directory) -> IgnoreRules {
        parent_rules.extend_with(directory, &self.rooted_base_path.join(&directory.path))
    }

    fn visit_entry(&mut self, rules: &IgnoreRules, directory: &Directory, entry: &Entry) -> WalkAction {
        if is_version_control_name(entry.name.to_bytes()) {
            return WalkAction::Skip;
        }
        if !rules.is_empty() {
            self.rooted_base_path.clone_into(&mut self.entry_path);
            self.entry_path.extend([directory.path.as_os_str(), entry.file_name()]);
            if rules.is_ignored(&self.entry_path, entry.is_directory()) {
                let path = directory.path.join(entry.file_name());
                self.findings.ignored_count += 1;
                self.findings.first_ignored_path =
                    self.findings.first_ignored_path.take().into_iter().chain([path]).min();
                return WalkAction::Skip;
            }
        }
        if entry.file_type == FileType::RegularFile
            && let Ok(file) = directory.open_file(entry)
        {
            let base_path = self.display_base_path;
            let get_display_path = || base_path.join(&directory.path).join(entry.file_name());
            self.findings.matches.extend(self.searcher.search_file(file, get_display_path));
        }
        if self.searcher.output_bytes.load(Ordering::Relaxed) > MAX_OUTPUT_BYTES {
            WalkAction::Stop
        } else {
            WalkAction::Descend
        }
    }
}

/// What one thread needs to search a file.
struct FileSearcher<'a> {
    matchers: ThreadMatchers<'a>,
    searcher: Searcher,
    buffer: Vec<u8>,
    /// A read that does not fill the buffer has reached the end of the file, which saves one of four system calls.
    is_short_read_final: bool,
    /// The total output size of all threads.
    output_bytes: &'a AtomicUsize,
    cancel: &'a CancellationToken,
}

impl FileSearcher<'_> {
    /// Returns `None` if `file` has no output. Only otherwise is `get_display_path` called.
    fn search_file(&mut self, mut file: File, get_display_path: impl Fn() -> PathBuf) -> Option<FileMatches> {
        let mut output = String::new();
        let mut formatted_path = None;
        // Returns whether the total output is still within its limit.
        let mut append_line = |line_number: &dyn Display, text: &str| {
            let path = formatted_path.get_or_insert_with(|| format_path(&get_display_path()));
            let line = format!("{path}:{line_number}:{text}\n");
            output.push_str(&line);
            self.output_bytes.fetch_add(line.len(), Ordering::Relaxed) + line.len() <= MAX_OUTPUT_BYTES
        };
        let search_result = match file.read(&mut self.buffer) {
            Ok(length) => {
                let head = &self.buffer[..length];
                let is_whole_file = length < READ_BUFFER_BYTES && self.is_short_read_final;
                let matcher = self.matchers.select_matcher(is_whole_file.then_some(head))?;
                let sink =
                    sinks::Bytes(|line_number, line| Ok(append_line(&line_number, &format_excerpt(matcher, line))));
                if is_whole_file {
                    self.searcher.search_slice(matcher, head, sink)
                } else {
                    self.searcher.search_reader(
                        matcher,
                        head.chain(CancellableReader { file, cancel: self.cancel }),
                        sink,
                    )
                }
            }
            Err(error) => Err(error),
        };
        if let Err(error) = search_result {
            append_line(&"?", &format!("[not searched to its end: {error}]"));
        }
        (!output.is_empty()).then(|| FileMatches { path: get_display_path(), output })
    }
}

/// Returns `line` without its terminator, shortened to [`MAX_EXCERPT_BYTES`] around its first match.
fn format_excerpt(matcher: &RegexMatcher, line: &[u8]) -> String {
    let line = line.trim_suffix(b"\n").trim_suffix(b"\r");
    if line.len() <= MAX_EXCERPT_BYTES {
        return String::from_utf8_lossy(line).into_owned();
    }
    let match_offset = matcher.find(line).ok().flatten().map_or(0, |first_match| first_match.start());
    let start = match_offset.saturating_sub(MAX_EXCERPT_BYTES / 2);
    let end = line.len().min(start + MAX_EXCERPT_BYTES);
    format!("{} [bytes {start} to {end} of a line of {}]", String::from_utf8_lossy(&line[start..end]), line.len())
}

/// Reports the end of the file once `cancel` is cancelled, so that a huge file does not occupy a thread after its call
/// has ended.
struct CancellableReader<'a> {
    file: File,
    cancel: &'a CancellationToken,
}

impl Read for CancellableReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.cancel.is_cancelled() { Ok(0) } else { self.file.read(buffer) }
    }
}
