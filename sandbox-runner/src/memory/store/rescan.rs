//! Verifying and scanning the directory, which the agent can remove or replace at any time.

use std::io;

use super::MountedStore;
use crate::memory::mount::DirectoryIntegrity;
use crate::memory::notes::SyncEvent;
use crate::memory::remote::RemoteStore;
use crate::memory::scan::DirectoryScan;

const MAX_SCAN_ATTEMPTS: usize = 4;

impl<R: RemoteStore> MountedStore<R> {
    /// Updates `self.scan` and `self.scan_error`.
    pub(super) fn rescan_directory(&mut self) -> io::Result<()> {
        let result = self.scan_intact_directory();
        self.scan_error = result.as_ref().err().map(io::Error::to_string);
        self.scan = result?;
        Ok(())
    }

    /// Repairs the directory if necessary, and reports a repair to the agent.
    pub(super) fn verify_directory(&mut self) -> io::Result<DirectoryIntegrity> {
        let integrity = self.mount.verify_and_repair()?;
        if integrity == DirectoryIntegrity::Repaired {
            self.directory_integrity = DirectoryIntegrity::Repaired;
            self.report_event("", SyncEvent::DirectoryRepaired);
        }
        if integrity != DirectoryIntegrity::Intact {
            self.baseline.set_directory_id(self.mount.directory_id);
            self.seen_versions.lock().set_directory(self.mount.directory.clone());
        }
        Ok(integrity)
    }

    fn scan_intact_directory(&mut self) -> io::Result<DirectoryScan> {
        self.verify_directory()?;
        for _ in 0..MAX_SCAN_ATTEMPTS {
            let result = DirectoryScan::capture(&self.mount.directory, &self.scan);
            // If the directory was removed during the scan, the result lacks files that nobody deleted individually.
            if self.verify_directory()? == DirectoryIntegrity::Intact {
                return result;
            }
        }
        Err(io::Error::other(format!("the directory was removed during each of {MAX_SCAN_ATTEMPTS} scans")))
    }
}
