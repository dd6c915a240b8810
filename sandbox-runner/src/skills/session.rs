//! All skills of one session: installs them, retries those that failed, and tells the agent which are missing.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use agents_api::{Backoff, Client, Session, SkillRef};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::directory::SkillDirectory;
use super::download::SkillDownloader;
use super::install::{InstallOutcome, InstallStatus, Installer, SkillNames};
use crate::fs::poll_on_blocking_pool;

/// Keeps the note short when many skills fail for the same reason.
const MAX_NOTE_LINES: usize = 20;
const INITIAL_RETRY_DELAY: Duration = Duration::from_secs(4);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(2);

/// Installs the skills of the session's agent and its subagents. The skills that an earlier run left are reused,
/// replaced or removed. Those that fail are retried in the background.
pub async fn install_skills(client: &Client, session: &Session, workdir: &Path, state_dir: &Path) -> InstalledSkills {
    let requested_skills: Vec<SkillRef> = session.skills().into_iter().cloned().collect();
    let directory = Arc::new(SkillDirectory::open(workdir, state_dir));
    // A session without skills must not wait for a thread of the blocking pool.
    if requested_skills.is_empty() && directory.list_skills().is_empty() {
        return InstalledSkills { directory, report: SharedReport::default(), retry_task: None };
    }
    let (client, state_dir) = (client.clone(), state_dir.to_owned());
    poll_on_blocking_pool(async move {
        let mut installation =
            Installation { client, state_dir, directory: directory.clone(), skill_names: SkillNames::new() };
        let outcomes = installation.install_and_clean_up(requested_skills).await;
        let report = SharedReport::default();
        let failed_skills = report.lock().record_first_attempt(outcomes);
        let retry_task = (!failed_skills.is_empty()).then(|| {
            let retries = installation.retry_until_installed(failed_skills, report.clone());
            AbortOnDropHandle::new(tokio::spawn(poll_on_blocking_pool(retries)))
        });
        InstalledSkills { directory, report, retry_task }
    })
    .await
}

/// The result of [`install_skills`].
pub struct InstalledSkills {
    directory: Arc<SkillDirectory>,
    report: SharedReport,
    retry_task: Option<AbortOnDropHandle<()>>,
}

impl InstalledSkills {
    /// Returns a message that lists the skills that are not at their usual path at present, if there are any.
    pub fn format_problems(&self) -> Option<String> {
        self.report.lock().format_problems()
    }

    /// Returns the notes that the agent has not received yet.
    pub fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut self.report.lock().pending_notes)
    }

    pub async fn stop_retries(&mut self) {
        if let Some(retry_task) = self.retry_task.take() {
            retry_task.abort();
            let _ = retry_task.await;
        }
    }

    /// Removes the directories that the runner installed, and nothing else.
    pub async fn remove_all(&self) {
        if !self.directory.list_skills().is_empty() {
            let directory = self.directory.clone();
            poll_on_blocking_pool(async move { remove_all_except(&directory, &HashSet::new()) }).await;
        }
    }
}

/// What the attempts of one run share. Its methods block.
struct Installation {
    client: Client,
    state_dir: PathBuf,
    directory: Arc<SkillDirectory>,
    skill_names: SkillNames,
}

impl Installation {
    async fn install_and_clean_up(&mut self, requested_skills: Vec<SkillRef>) -> Vec<InstallOutcome> {
        log_cleanup_error(self.directory.remove_staging_directories());
        let outcomes = self.install(requested_skills).await;
        let names_in_use = outcomes.iter().filter_map(|outcome| outcome.directory_name.clone()).collect();
        remove_all_except(&self.directory, &names_in_use);
        outcomes
    }

    async fn retry_until_installed(mut self, mut failed_skills: Vec<SkillRef>, report: SharedReport) {
        let mut backoff = Backoff::new(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY);
        while !failed_skills.is_empty() {
            sleep(backoff.next_delay()).await;
            let outcomes = self.install(failed_skills).await;
            failed_skills = report.lock().record_retry(outcomes);
        }
    }

    async fn install(&mut self, requested_skills: Vec<SkillRef>) -> Vec<InstallOutcome> {
        let installer = Installer::new(SkillDownloader::new(&self.client, &self.state_dir), self.directory.clone());
        installer.install_all(requested_skills, &mut self.skill_names).await
    }
}

fn remove_all_except(directory: &SkillDirectory, names_to_keep: &HashSet<String>) {
    for name in directory.list_skills().into_keys().filter(|name| !names_to_keep.contains(name)) {
        log_cleanup_error(directory.remove_skill(&name));
    }
}

fn log_cleanup_error(result: std::io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "cannot clean up the skills directory");
    }
}

#[derive(Clone, Default)]
struct SharedReport(Arc<Mutex<SkillReport>>);

impl SharedReport {
    fn lock(&self) -> MutexGuard<'_, SkillReport> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct SkillReport {
    /// One line for each skill that is not at its usual path, by skill ID.
    problems: BTreeMap<String, String>,
    pending_notes: Vec<String>,
}

impl SkillReport {
    /// Returns the skills to retry.
    fn record_first_attempt(&mut self, outcomes: Vec<InstallOutcome>) -> Vec<SkillRef> {
        let failed_skills = self.update_problems(outcomes);
        for problem in self.problems.values() {
            tracing::error!("{problem}");
        }
        self.pending_notes.extend(self.format_problems());
        failed_skills
    }

    /// Returns the skills to retry. The agent already knows of their failure, so it is told only of a success.
    fn record_retry(&mut self, outcomes: Vec<InstallOutcome>) -> Vec<SkillRef> {
        let installed = outcomes
            .iter()
            .filter(|outcome| matches!(outcome.status, InstallStatus::Installed | InstallStatus::Relocated));
        let note = format_note("These skills are now installed:", installed.map(|outcome| outcome.message.as_str()));
        self.pending_notes.extend(note.inspect(|note| tracing::info!("{note}")));
        self.update_problems(outcomes)
    }

    fn update_problems(&mut self, outcomes: Vec<InstallOutcome>) -> Vec<SkillRef> {
        let mut failed_skills = Vec::new();
        for InstallOutcome { requested, status, message, .. } in outcomes {
            if status == InstallStatus::Installed {
                self.problems.remove(&requested.skill_id);
            } else {
                self.problems.insert(requested.skill_id.clone(), message);
            }
            if status == InstallStatus::Failed {
                failed_skills.push(requested);
            }
        }
        failed_skills
    }

    fn format_problems(&self) -> Option<String> {
        format_note("Not all skills are installed at their usual path:", self.problems.values().map(String::as_str))
    }
}

/// Returns `None` if there are no `lines`.
fn format_note<'a>(heading: &str, lines: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut lines: Vec<_> = lines.collect();
    lines.sort_unstable();
    let (listed, omitted) = lines.split_at(lines.len().min(MAX_NOTE_LINES));
    let footer = match omitted.len() {
        0 => String::new(),
        omitted_count => format!("\nand {omitted_count} more"),
    };
    (!lines.is_empty()).then(|| format!("[{heading}\n{}{footer}]", listed.join("\n")))
}
