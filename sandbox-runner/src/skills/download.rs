//! Fetches skill versions and archives from the API, retrying during an outage. Writes to disk block.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use agents_api::{Client, SkillRef};

use super::archive::{ArchiveError, MAX_UNPACKED_BYTES};
use super::error::SkillError;
use super::manifest::ResolvedSkill;
use crate::fs::state_dir::create_private_dir;
use crate::retry::RetryBudget;

/// How long failing downloads are retried, and so how long they delay the first tool call.
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);
/// The margin allows for the headers of an uncompressed archive.
const MAX_ARCHIVE_BYTES: u64 = MAX_UNPACKED_BYTES + (32 << 20);

pub struct SkillDownloader<'a> {
    client: &'a Client,
    spool_dir: &'a Path,
    retry_budget: RetryBudget,
}

impl<'a> SkillDownloader<'a> {
    /// Archives are written to unnamed temporary files in `spool_dir`, which the agent cannot open.
    pub fn new(client: &'a Client, spool_dir: &'a Path) -> Self {
        Self { client, spool_dir, retry_budget: RetryBudget::new(RETRY_TIMEOUT) }
    }

    pub async fn fetch_version(&self, skill: &SkillRef) -> Result<ResolvedSkill, SkillError> {
        let version = self.retry_budget.retry(|| self.client.get_skill_version(skill)).await?;
        Ok(ResolvedSkill { skill_id: skill.skill_id.clone(), version_id: version.id, name: version.name })
    }

    pub async fn download_archive(&self, skill: &ResolvedSkill) -> Result<File, SkillError> {
        self.retry_budget.retry(|| self.download_to_spool_file(skill)).await
    }

    async fn download_to_spool_file(&self, skill: &ResolvedSkill) -> Result<File, SkillError> {
        let mut download = self.client.download_skill(&skill.skill_id, &skill.version_id).await?;
        create_private_dir(self.spool_dir)?;
        let mut file = tempfile::tempfile_in(self.spool_dir)?;
        let mut received_bytes = 0;
        while let Some(chunk) = download.next_chunk().await? {
            received_bytes += chunk.len() as u64;
            if received_bytes.max(download.content_length().unwrap_or(0)) > MAX_ARCHIVE_BYTES {
                return Err(ArchiveError::TooLarge.into());
            }
            file.write_all(&chunk)?;
        }
        Ok(file)
    }
}
