//! Installs skills concurrently. One that fails does not stop the others.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use agents_api::SkillRef;
use futures::{StreamExt, stream};

use super::directory::SkillDirectory;
use super::download::SkillDownloader;
use super::error::SkillError;
use super::manifest::ResolvedSkill;
use crate::fs::paths::{TEMPORARY_PREFIX, is_single_component};
use crate::fs::run_blocking;

const MAX_CONCURRENT_SKILLS: usize = 16;

/// The ID of the skill that has each name.
pub type SkillNames = HashMap<String, String>;

/// The result for one skill.
pub struct InstallOutcome {
    pub requested: SkillRef,
    /// The directory that holds some version of the skill.
    pub directory_name: Option<String>,
    pub status: InstallStatus,
    /// A line for a note.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstallStatus {
    Installed,
    /// It is installed under another name, because the user has a directory with its own.
    Relocated,
    /// A later attempt may succeed.
    Failed,
    /// The skill itself is invalid.
    Rejected,
}

pub struct Installer<'a> {
    downloader: SkillDownloader<'a>,
    directory: Arc<SkillDirectory>,
    /// What was installed before, by directory name.
    previous_skills: BTreeMap<String, ResolvedSkill>,
}

impl<'a> Installer<'a> {
    pub fn new(downloader: SkillDownloader<'a>, directory: Arc<SkillDirectory>) -> Self {
        Self { downloader, previous_skills: directory.list_skills(), directory }
    }

    /// `skill_names` holds the names that earlier calls assigned, and receives those that this one assigns.
    pub async fn install_all(
        &self,
        requested_skills: Vec<SkillRef>,
        skill_names: &mut SkillNames,
    ) -> Vec<InstallOutcome> {
        stream::iter(requested_skills)
            .map(|requested| async move { (self.resolve_skill(&requested).await, requested) })
            // Keep the session's order here, because the first skill with a name keeps that name.
            .buffered(MAX_CONCURRENT_SKILLS)
            .map(|(result, requested)| {
                let result = result.and_then(|skill| {
                    let owner_id = skill_names.entry(skill.name.clone()).or_insert_with(|| skill.skill_id.clone());
                    if *owner_id == skill.skill_id { Ok(skill) } else { Err(SkillError::DuplicateName(skill.name)) }
                });
                async move {
                    match result {
                        Ok(skill) => self.install_resolved_skill(requested, &skill).await,
                        Err(error) => self.describe_failure(requested, None, &error),
                    }
                }
            })
            .buffer_unordered(MAX_CONCURRENT_SKILLS)
            .collect()
            .await
    }

    /// Sends no request if `requested` names a version that is already installed. `latest` always needs a request.
    async fn resolve_skill(&self, requested: &SkillRef) -> Result<ResolvedSkill, SkillError> {
        let previous_skill = self.previous_skills.values().find(|skill| {
            skill.skill_id == requested.skill_id && requested.version.as_ref() == Some(&skill.version_id)
        });
        let skill = match previous_skill {
            Some(skill) => skill.clone(),
            None => self.downloader.fetch_version(requested).await?,
        };
        if !is_single_component(&skill.name) || skill.name.starts_with(TEMPORARY_PREFIX) {
            return Err(SkillError::InvalidName(skill.name));
        }
        Ok(skill)
    }

    async fn install_resolved_skill(&self, requested: SkillRef, skill: &ResolvedSkill) -> InstallOutcome {
        let directory_name = match self.reuse_or_download(skill).await {
            Ok(directory_name) => directory_name,
            Err(error) => return self.describe_failure(requested, Some(&skill.name), &error),
        };
        let label = format_label(&skill.skill_id, Some(&skill.name));
        let [actual_path, usual_path] = [&directory_name, &skill.name].map(|name| self.directory.get_skill_path(name));
        let (status, message) = if actual_path == usual_path {
            (InstallStatus::Installed, format!("{label} is in {actual_path:?}"))
        } else {
            (InstallStatus::Relocated, format!("{label} is in {actual_path:?}, because {usual_path:?} already exists"))
        };
        InstallOutcome { requested, directory_name: Some(directory_name), status, message }
    }

    /// Returns the name of the directory that holds `skill`.
    async fn reuse_or_download(&self, skill: &ResolvedSkill) -> Result<String, SkillError> {
        let (directory, owned_skill) = (self.directory.clone(), skill.clone());
        if let Some(directory_name) = run_blocking(move || Ok(directory.find_unmodified_skill(&owned_skill))).await? {
            return Ok(directory_name);
        }
        let archive = self.downloader.download_archive(skill).await?;
        let (directory, owned_skill) = (self.directory.clone(), skill.clone());
        run_blocking(move || Ok(directory.install_skill(&owned_skill, archive))).await?
    }

    /// A skill that fails keeps the directory that an earlier run installed for it.
    fn describe_failure(&self, requested: SkillRef, name: Option<&str>, error: &SkillError) -> InstallOutcome {
        let mut message = format!("{} could not be installed: {error}", format_label(&requested.skill_id, name));
        let directory_name = self
            .directory
            .list_skills()
            .into_iter()
            .find(|(_, skill)| skill.skill_id == requested.skill_id)
            .map(|(name, _)| name);
        if let Some(directory_name) = &directory_name {
            let path = self.directory.get_skill_path(directory_name);
            message.push_str(&format!("; {path:?} is from an earlier run, and may be out of date"));
        }
        let status = if error.is_permanent() { InstallStatus::Rejected } else { InstallStatus::Failed };
        InstallOutcome { requested, directory_name, status, message }
    }
}

/// Identifies a skill in a note, on one line whatever its ID and name contain.
fn format_label(skill_id: &str, name: Option<&str>) -> String {
    match name {
        Some(name) => format!("skill {name:?} ({})", skill_id.escape_debug()),
        None => format!("skill {}", skill_id.escape_debug()),
    }
}
