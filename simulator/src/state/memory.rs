//! A memory store: its limits, its preconditions, and a journal of every change.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use icu_normalizer::ComposingNormalizerBorrowed;
use icu_properties::CodePointMapData;
use icu_properties::props::GeneralCategory;
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::clock::Time;
use crate::error::{ApiError, Result};
use crate::id::generate_id;

const MAX_CONTENT_BYTES: usize = 102_400;
const MAX_PATH_BYTES: usize = 1024;
const MAX_PATH_SEGMENTS: usize = 20;
const MAX_MEMORIES: usize = 10_000;

/// A memory in the API's representation.
#[derive(Clone, Serialize)]
#[serde(tag = "type", rename = "memory")]
pub struct Memory {
    pub id: String,
    memory_store_id: String,
    memory_version_id: String,
    pub path: String,
    /// Always set in a store. It is `None` only in a response with the `basic` view.
    pub content: Option<Arc<str>>,
    content_sha256: String,
    content_size_bytes: usize,
    created_at: String,
    updated_at: String,
}

impl Memory {
    fn check_precondition(&self, expected_sha256: Option<&str>) -> Result<()> {
        if expected_sha256.is_some_and(|expected| expected != self.content_sha256) {
            let error = ApiError::conflict("the memory has changed");
            return Err(error.with_field("type", "memory_precondition_failed_error"));
        }
        Ok(())
    }
}

/// A change to an existing memory. A field that is `None` keeps its value, or is not checked.
#[derive(Default)]
pub struct MemoryUpdate<'a> {
    pub path: Option<String>,
    pub content: Option<&'a str>,
    pub expected_sha256: Option<&'a str>,
}

#[derive(Serialize)]
pub struct JournalEntry {
    #[serde(rename = "at")]
    changed_at: Time,
    path: String,
    /// `None` for a deletion.
    content: Option<Arc<str>>,
    /// The session whose token made the change.
    #[serde(rename = "session")]
    session_id: Option<String>,
}

/// The `session_id` argument of each write is the session whose token made the request, for the journal.
pub struct MemoryStore {
    /// The store in the API's representation.
    pub json: Value,
    pub memories_by_path: BTreeMap<String, Memory>,
    pub journal: Vec<JournalEntry>,
    paths_by_id: HashMap<String, String>,
}

impl MemoryStore {
    pub fn new(json: Value) -> Self {
        Self { json, memories_by_path: BTreeMap::new(), journal: Vec::new(), paths_by_id: HashMap::new() }
    }

    pub fn default_mount_path(&self) -> String {
        let name = self.json["name"].as_str().unwrap_or_default();
        let words = name.split(|character: char| !character.is_ascii_alphanumeric());
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        format!("/mnt/memory/{}", words.join("-").to_lowercase())
    }

    pub fn get_memory(&self, memory_id: &str) -> Result<&Memory> {
        let memory = self.paths_by_id.get(memory_id).map(|path| &self.memories_by_path[path]);
        memory.ok_or_else(|| ApiError::not_found("Memory", memory_id))
    }

    /// Iterates over the memories whose path is not less than `start_path`, in path order.
    pub fn iter_from<'a>(&'a self, start_path: &str) -> impl Iterator<Item = &'a Memory> + use<'a> {
        let range = (Bound::Included(start_path), Bound::Unbounded);
        self.memories_by_path.range::<str, _>(range).map(|(_, memory)| memory)
    }

    pub fn create_memory(&mut self, path: String, content: &str, session_id: Option<&str>) -> Result<&Memory> {
        self.check_path_available(&path, None)?;
        if self.memories_by_path.len() >= MAX_MEMORIES {
            return Err(ApiError::bad_request(format!("a store holds at most {MAX_MEMORIES} memories")));
        }
        self.save_memory(generate_id("mem"), path, content, session_id)
    }

    pub fn update_memory(
        &mut self,
        memory_id: &str,
        update: MemoryUpdate,
        session_id: Option<&str>,
    ) -> Result<&Memory> {
        let current = self.get_memory(memory_id)?.clone();
        let path = update.path.unwrap_or_else(|| current.path.clone());
        let content = update.content.or(current.content.as_deref()).unwrap_or_default();
        // An update that changes nothing succeeds even if its precondition does not hold.
        if path == current.path && Some(content) == current.content.as_deref() {
            return self.get_memory(memory_id);
        }
        current.check_precondition(update.expected_sha256)?;
        self.check_path_available(&path, Some(memory_id))?;
        self.save_memory(memory_id.to_owned(), path, content, session_id)
    }

    pub fn delete_memory(
        &mut self,
        memory_id: &str,
        expected_sha256: Option<&str>,
        session_id: Option<&str>,
    ) -> Result<()> {
        let memory = self.get_memory(memory_id)?;
        memory.check_precondition(expected_sha256)?;
        let path = memory.path.clone();
        self.paths_by_id.remove(memory_id);
        self.memories_by_path.remove(&path);
        self.record_change(path, None, session_id);
        Ok(())
    }

    fn save_memory(
        &mut self,
        memory_id: String,
        path: String,
        content: &str,
        session_id: Option<&str>,
    ) -> Result<&Memory> {
        if content.len() > MAX_CONTENT_BYTES {
            return Err(ApiError::bad_request(format!("content is over {MAX_CONTENT_BYTES} bytes")));
        }
        let now = Time::now().to_rfc3339();
        let previous_path = self.paths_by_id.insert(memory_id.clone(), path.clone());
        let previous = previous_path.and_then(|path| self.memories_by_path.remove(&path));
        if let Some(previous) = &previous
            && previous.path != path
        {
            self.record_change(previous.path.clone(), None, session_id);
        }
        let memory = Memory {
            id: memory_id,
            memory_store_id: self.json["id"].as_str().unwrap_or_default().to_owned(),
            memory_version_id: generate_id("memver"),
            path: path.clone(),
            content: Some(content.into()),
            content_sha256: hex::encode(Sha256::digest(content)),
            content_size_bytes: content.len(),
            created_at: previous.map_or_else(|| now.clone(), |previous| previous.created_at),
            updated_at: now,
        };
        self.record_change(path.clone(), memory.content.clone(), session_id);
        Ok(self.memories_by_path.entry(path).or_insert(memory))
    }

    fn record_change(&mut self, path: String, content: Option<Arc<str>>, session_id: Option<&str>) {
        let session_id = session_id.map(str::to_owned);
        self.journal.push(JournalEntry { changed_at: Time::now(), path, content, session_id });
    }

    /// Fails if `path` is malformed, or is equal to, an ancestor of or a descendant of the path of a memory other than
    /// `ignored_memory_id`.
    fn check_path_available(&self, path: &str, ignored_memory_id: Option<&str>) -> Result<()> {
        validate_path(path)?;
        let prefix = format!("{path}/");
        let same_or_ancestors =
            prefix.match_indices('/').filter_map(|(slash_index, _)| self.memories_by_path.get(&prefix[..slash_index]));
        let descendants = self.iter_from(&prefix).take_while(|memory| memory.path.starts_with(&prefix));
        match same_or_ancestors.chain(descendants).find(|memory| Some(memory.id.as_str()) != ignored_memory_id) {
            None => Ok(()),
            Some(conflicting) => Err(ApiError::conflict("the path conflicts with another memory")
                .with_field("type", "memory_path_conflict_error")
                .with_field("conflicting_memory_id", json!(conflicting.id))
                .with_field("conflicting_path", json!(conflicting.path))),
        }
    }
}

fn validate_path(path: &str) -> Result<()> {
    use GeneralCategory::{Control, Format, LineSeparator, ParagraphSeparator};
    let categories = CodePointMapData::<GeneralCategory>::new();
    let is_forbidden =
        |character| matches!(categories.get(character), Control | Format | LineSeparator | ParagraphSeparator);
    let mut segments = path.split('/').skip(1);
    let violation = if !path.starts_with('/') {
        "must start with a slash"
    } else if path.len() > MAX_PATH_BYTES || segments.clone().count() > MAX_PATH_SEGMENTS {
        "is too long or too deep"
    } else if segments.any(|segment| ["", ".", ".."].contains(&segment)) {
        "has an empty, `.` or `..` segment"
    } else if path.chars().any(is_forbidden) {
        "has a control or format character"
    } else if !ComposingNormalizerBorrowed::new_nfc().is_normalized(path) {
        "is not in Unicode NFC"
    } else {
        return Ok(());
    };
    Err(ApiError::bad_request(format!("the path {violation}")))
}
