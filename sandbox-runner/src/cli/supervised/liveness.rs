//! The liveness file, with which an exec probe distinguishes a blocked runner from an idle one without opening a port.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

const UPDATE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_FILE_AGE: Duration = Duration::from_secs(10);

/// Creates the file and keeps updating its modification time. The task shares the runtime that serves tool calls, so it
/// stops if that runtime is blocked.
pub fn spawn_liveness_updater(path: &Path) -> io::Result<()> {
    let file = File::create(path)?;
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPDATE_INTERVAL).await;
            if let Err(error) = file.set_modified(SystemTime::now()) {
                tracing::warn!(%error, "cannot update the liveness file");
            }
        }
    });
    Ok(())
}

/// Implements `sandbox-runner alive`.
pub fn check_liveness(path: &Path) -> ExitCode {
    let modified_at = fs::metadata(path).and_then(|metadata| metadata.modified());
    match modified_at.map(|time| time.elapsed().unwrap_or_default()) {
        Ok(age) if age <= MAX_FILE_AGE => return ExitCode::SUCCESS,
        Ok(age) => eprintln!("the runner has not updated {path:?} for {} s", age.as_secs()),
        Err(error) => eprintln!("cannot read the liveness file {path:?}: {error}"),
    }
    ExitCode::FAILURE
}
