//! Decides which entries the ignore files exclude, by ripgrep's rules.

use std::ffi::CStr;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::FileType;

use super::directory::{Directory, Entry};
use super::roots::ResolvedPath;

const MAX_IGNORE_FILE_BYTES: u64 = 1 << 20;
const VERSION_CONTROL_NAMES: [&CStr; 4] = [c".git", c".hg", c".jj", c".svn"];

/// Whether an entry with this name holds a version control system's own data.
pub fn is_version_control_name(name: &[u8]) -> bool {
    name.starts_with(b".") && VERSION_CONTROL_NAMES.iter().any(|known_name| known_name.to_bytes() == name)
}

/// The rules that apply in one directory. They are matched against paths whose root directory is written as `/`.
///
/// The lists are in order of precedence. In each, the last matcher that matches a path decides.
#[derive(Clone, Default)]
pub struct IgnoreRules {
    rgignore_matchers: Vec<Arc<Gitignore>>,
    ignore_matchers: Vec<Arc<Gitignore>>,
    /// The current repository's `info/exclude` and `.gitignore` files.
    git_matchers: Vec<Arc<Gitignore>>,
    is_in_repository: bool,
}

impl IgnoreRules {
    /// Loads the ignore files from the root down to `directory`, which is at `start`. Also returns the path of
    /// `directory` in the form that the rules match.
    pub fn load_for_walk(start: &ResolvedPath, directory: &Directory) -> (Self, PathBuf) {
        let rooted_path: PathBuf = Path::new("/").join(&start.relative_path).components().collect();
        let mut rules = Self::default();
        for ancestor in Vec::from_iter(rooted_path.ancestors().skip(1)).into_iter().rev() {
            let relative_path = Path::new(".").join(ancestor.strip_prefix("/").unwrap_or(ancestor));
            if let Ok(ancestor_directory) = Directory::open(&start.root, &relative_path) {
                rules = rules.extend_with(&ancestor_directory, ancestor);
            }
        }
        (rules.extend_with(directory, &rooted_path), rooted_path)
    }

    /// Returns these rules extended with the ignore files in `directory`, whose path is `path`.
    pub fn extend_with(&self, directory: &Directory, path: &Path) -> Self {
        let mut rules = self.clone();
        if !directory.entries.iter().any(|entry| entry.name.to_bytes().starts_with(b".")) {
            return rules;
        }
        if let Some(repository_entry) = directory.find_entry(c".git").or_else(|| directory.find_entry(c".jj")) {
            rules.is_in_repository = true;
            // Git's ignore files outside a repository do not apply to the files in it.
            rules.git_matchers = Vec::from_iter(load_git_exclude_file(directory, repository_entry, path));
        }
        if rules.is_in_repository {
            rules.git_matchers.extend(load_ignore_file(directory, c".gitignore", path));
        }
        rules.ignore_matchers.extend(load_ignore_file(directory, c".ignore", path));
        rules.rgignore_matchers.extend(load_ignore_file(directory, c".rgignore", path));
        rules
    }

    pub fn is_empty(&self) -> bool {
        self.list_matchers().next().is_none()
    }

    pub fn is_ignored(&self, path: &Path, is_directory: bool) -> bool {
        let mut verdicts = self.list_matchers().map(|matcher| matcher.matched(path, is_directory));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }

    fn list_matchers(&self) -> impl Iterator<Item = &Arc<Gitignore>> {
        [&self.rgignore_matchers, &self.ignore_matchers, &self.git_matchers]
            .into_iter()
            .flat_map(|list| list.iter().rev())
    }
}

/// Loads `.git/info/exclude`.
fn load_git_exclude_file(repository: &Directory, git_entry: &Entry, base: &Path) -> Option<Arc<Gitignore>> {
    let git_directory = repository.open_subdirectory(git_entry).ok()?;
    let info_directory = git_directory.open_subdirectory(git_directory.find_entry(c"info")?).ok()?;
    load_ignore_file(&info_directory, c"exclude", base)
}

/// Loads the file `name` from `directory`. Its patterns are relative to `base`.
fn load_ignore_file(directory: &Directory, name: &CStr, base: &Path) -> Option<Arc<Gitignore>> {
    let entry = directory.find_entry(name).filter(|entry| entry.file_type == FileType::RegularFile)?;
    let mut bytes = Vec::new();
    directory.open_file(entry).ok()?.take(MAX_IGNORE_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    let mut builder = GitignoreBuilder::new(base);
    for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
        // Git also skips a line that it cannot parse.
        let _ = builder.add_line(None, line);
    }
    builder.build().ok().map(Arc::new)
}
