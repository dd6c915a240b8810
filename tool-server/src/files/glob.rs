//! The `glob` tool: lists the most recently modified paths that match a pattern, with ignored paths last.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet};
use rustix::fs::FileType;
use tokio_util::sync::CancellationToken;
use tool_protocol::ToolOutput;
use tool_protocol::input::ToolInput;

use super::directory::{Directory, Entry, ModifiedTime};
use super::error::{FileToolError, IoResultExt};
use super::ignore_rules::{IgnoreRules, is_version_control_name};
use super::roots::{Roots, strip_home_prefix};
use super::search::{NO_MATCHES, format_path, get_search_path};
use super::walk::{Visitor, WalkAction, walk_tree};

const MAX_RESULTS: usize = 200;
const MAX_PATTERN_BYTES: usize = 4096;

pub fn run_glob(roots: &Roots, input: &ToolInput, cancel: &CancellationToken) -> Result<ToolOutput, FileToolError> {
    let (base, pattern_text) = split_base(input.get_required("pattern")?, get_search_path(input)?);
    let pattern = Pattern::parse(pattern_text)?;
    let start_path = match format!("{base}{}", pattern.literal_prefix) {
        path if path.is_empty() => "/".to_owned(),
        path => path,
    };
    let open_result = roots
        .resolve_path(&start_path)
        .and_then(|resolved| Ok((Directory::open(&resolved.root, &resolved.relative_path)?, resolved)));
    let (start, resolved) = match open_result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(ToolOutput::text(NO_MATCHES));
        }
        result => result.with_path(&start_path)?,
    };

    let (rules, rooted_base_path) = IgnoreRules::load_for_walk(&resolved, &start);
    let base_path = resolved.display_path;
    let visitors = walk_tree(start, GlobScope::Project(rules), cancel, || GlobVisitor {
        roots,
        base_path: &base_path,
        rooted_base_path: &rooted_base_path,
        pattern: pattern.clone(),
        entry_path: PathBuf::new(),
        newest_matches: BinaryHeap::new(),
        match_count: 0,
    });
    let match_count: usize = visitors.iter().map(|visitor| visitor.match_count).sum();
    let mut matches: Vec<_> = visitors.into_iter().flat_map(|visitor| visitor.newest_matches).collect();
    matches.sort_unstable();
    matches.truncate(MAX_RESULTS);
    let mut lines: Vec<_> = matches.iter().map(|matched| format_path(&base_path.join(&matched.path))).collect();
    if match_count == 0 {
        lines.push(NO_MATCHES.into());
    } else if match_count > MAX_RESULTS {
        lines.push(format!(
            "[truncated: these are the {MAX_RESULTS} newest of {match_count} matches, with ignored paths last; \
             narrow the pattern or the path]"
        ));
    }
    Ok(ToolOutput::text(lines.join("\n")))
}

#[derive(Clone)]
struct Pattern {
    /// The pattern's leading directories that have no wildcard, in the form `/a/b`. They are resolved like any other
    /// path instead of being walked, so one of them may be a symlink.
    literal_prefix: String,
    /// Matches paths that are relative to `literal_prefix`.
    matcher: GlobSet,
    /// The greatest depth of a directory that can contain a match.
    max_depth: usize,
    matches_only_directories: bool,
}

impl Pattern {
    fn parse(text: &str) -> Result<Self, FileToolError> {
        let mut components: Vec<_> = text.split('/').filter(|component| !matches!(*component, "" | ".")).collect();
        if components.contains(&"..") {
            return Err(FileToolError::ParentInPattern);
        } else if components.is_empty() || text.len() > MAX_PATTERN_BYTES {
            return Err(FileToolError::PatternLength { limit: MAX_PATTERN_BYTES });
        }
        let directories = &components[..components.len() - 1];
        let literal_count = directories.iter().take_while(|name| !name.contains(['*', '?', '[', '{', '\\'])).count();
        let literal_prefix = components.drain(..literal_count).flat_map(|name| ["/", name]).collect();
        let glob_text = components.join("/");
        Ok(Self {
            literal_prefix,
            matcher: build_matcher(&glob_text)?,
            max_depth: if glob_text.contains("**") { usize::MAX } else { components.len() - 1 },
            matches_only_directories: text.ends_with('/'),
        })
    }
}

/// Returns the directory that `pattern` is relative to, which is empty for `/`, and the rest of `pattern`.
fn split_base<'a>(pattern: &'a str, search_path: &'a str) -> (&'a str, &'a str) {
    match pattern.split_once('/') {
        Some((base, rest)) if base.is_empty() || strip_home_prefix(base).is_some() => (base, rest),
        _ => (search_path, pattern),
    }
}

/// Brackets match a character class, and also themselves, because web frameworks name files and directories `[slug]`.
fn build_matcher(text: &str) -> Result<GlobSet, globset::Error> {
    let build_glob = |text: &str| {
        GlobBuilder::new(text).literal_separator(true).empty_alternates(true).allow_unclosed_class(true).build()
    };
    let mut globs = Vec::new();
    if text.contains('[') && !text.contains('\\') {
        let escape_brackets = |text: &str| text.replace('[', r"\[").replace(']', r"\]");
        let (directories, file_name) = text.split_at(text.rfind('/').unwrap_or(0));
        globs.extend(build_glob(&escape_brackets(text)));
        globs.extend(build_glob(&(escape_brackets(directories) + file_name)));
    }
    match build_glob(text) {
        Ok(glob) => globs.push(glob),
        // `[user-id]` is not a valid class.
        Err(error) if globs.is_empty() => return Err(error),
        Err(_) => {}
    }
    GlobSet::new(globs)
}

/// Whether a directory holds the project's own files.
enum GlobScope {
    Project(IgnoreRules),
    /// It is ignored, or holds installed packages or version control data.
    Ignored,
}

/// Sorts ignored paths last, then the newest first, and then by path.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MatchedPath {
    is_ignored: bool,
    modified_time: Reverse<ModifiedTime>,
    /// Not a `PathBuf`, whose comparison by components is slow. The files of one checkout often have equal times.
    path: OsString,
}

struct GlobVisitor<'a> {
    roots: &'a Roots,
    /// The absolute path of the directory where the walk started.
    base_path: &'a Path,
    /// The same directory in the form that the ignore rules match.
    rooted_base_path: &'a Path,
    pattern: Pattern,
    /// The path of the current entry, relative to `base_path`. It is reused to avoid an allocation for each entry.
    entry_path: PathBuf,
    /// At most [`MAX_RESULTS`] matches, with the one that sorts last at the top of the heap.
    newest_matches: BinaryHeap<MatchedPath>,
    match_count: usize,
}

impl Visitor for GlobVisitor<'_> {
    type Scope = GlobScope;

    fn enter_directory(&mut self, parent_scope: &GlobScope, directory: &Directory) -> GlobScope {
        let GlobScope::Project(rules) = parent_scope else { return GlobScope::Ignored };
        let path = self.rooted_base_path.join(&directory.path);
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        // Packages are recognized without an ignore file too, because a new project often has none yet.
        let holds_packages = name == b"node_modules" || directory.find_entry(c"pyvenv.cfg").is_some();
        if holds_packages || is_version_control_name(name) || rules.is_ignored(&path, true) {
            GlobScope::Ignored
        } else {
            GlobScope::Project(rules.extend_with(directory, &path))
        }
    }

    fn visit_entry(&mut self, scope: &GlobScope, directory: &Directory, entry: &Entry) -> WalkAction {
        self.entry_path.clone_from(&directory.path);
        self.entry_path.push(entry.file_name());
        if (entry.is_directory() || !self.pattern.matches_only_directories)
            && self.pattern.matcher.is_match(&self.entry_path)
            && (entry.file_type != FileType::Symlink || self.is_symlink_target_accessible())
            && let Some(modified_time) = directory.get_modified_time(entry)
        {
            let is_ignored = match scope {
                GlobScope::Project(rules) => {
                    !rules.is_empty()
                        && rules.is_ignored(&self.rooted_base_path.join(&self.entry_path), entry.is_directory())
                }
                GlobScope::Ignored => true,
            };
            self.record_match(is_ignored, Reverse(modified_time));
        }
        if directory.depth < self.pattern.max_depth { WalkAction::Descend } else { WalkAction::Skip }
    }
}

impl GlobVisitor<'_> {
    /// Whether the current entry's target exists inside its root.
    fn is_symlink_target_accessible(&self) -> bool {
        let resolved = self.roots.resolve_path(&self.base_path.join(&self.entry_path).to_string_lossy());
        resolved.is_ok_and(|resolved| resolved.root.exists(&resolved.relative_path))
    }

    fn record_match(&mut self, is_ignored: bool, modified_time: Reverse<ModifiedTime>) {
        self.match_count += 1;
        let path = self.entry_path.as_os_str();
        if self.newest_matches.len() < MAX_RESULTS {
            self.newest_matches.push(MatchedPath { is_ignored, modified_time, path: path.into() });
        } else if let Some(mut last) = self.newest_matches.peek_mut()
            && (is_ignored, modified_time, path) < (last.is_ignored, last.modified_time, &*last.path)
        {
            last.is_ignored = is_ignored;
            last.modified_time = modified_time;
            path.clone_into(&mut last.path);
        }
    }
}
