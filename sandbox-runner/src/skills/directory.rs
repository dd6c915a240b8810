//! The `<workdir>/skills` directory.
//!
//! A subdirectory is the runner's only if the manifest lists it and it still has the listed ID or digest. Any other
//! entry is the user's, and is never modified.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::archive::{FINDER_ATTRIBUTES_DIRECTORY, unpack_archive};
use super::digest::{hash_directory, hash_metadata};
use super::error::SkillError;
use super::manifest::{Manifest, ManifestEntry, ResolvedSkill, get_manifest_path};
use crate::fs::confined_dir::{ConfinedDir, none_if_not_found};
use crate::fs::paths::{TEMPORARY_PREFIX, generate_temporary_name};

const SKILLS_DIRECTORY_NAME: &str = "skills";

/// Every method blocks.
pub struct SkillDirectory {
    workdir: PathBuf,
    manifest_path: PathBuf,
    manifest: Mutex<Manifest>,
}

impl SkillDirectory {
    pub fn open(workdir: &Path, state_dir: &Path) -> Self {
        let manifest_path = get_manifest_path(workdir, state_dir);
        let manifest = Mutex::new(Manifest::load(&manifest_path));
        Self { workdir: workdir.to_owned(), manifest_path, manifest }
    }

    pub fn get_skill_path(&self, directory_name: &str) -> PathBuf {
        self.workdir.join(SKILLS_DIRECTORY_NAME).join(directory_name)
    }

    /// Returns the skills that this run and earlier runs installed, by directory name.
    pub fn list_skills(&self) -> BTreeMap<String, ResolvedSkill> {
        self.lock_manifest().directories.iter().map(|(name, entry)| (name.clone(), entry.skill.clone())).collect()
    }

    /// Returns the name of the directory that holds `skill` exactly as it was unpacked, if there is one.
    pub fn find_unmodified_skill(&self, skill: &ResolvedSkill) -> Option<String> {
        let (name, entry) = {
            let manifest = self.lock_manifest();
            let (name, entry) = manifest.directories.iter().find(|(_, entry)| entry.skill == *skill)?;
            (name.clone(), entry.clone())
        };
        let directory = self.ensure_root().ok()?.open_subdir(&name).ok()?;
        // The first release unpacked an archive from macOS Finder one directory too deep.
        if directory.contains(FINDER_ATTRIBUTES_DIRECTORY).ok()? {
            return None;
        }
        let is_untouched = entry.metadata_digest.is_some() && hash_metadata(&directory).ok() == entry.metadata_digest;
        (is_untouched || hash_directory(&directory).ok()? == entry.digest).then_some(name)
    }

    /// Unpacks `archive` into a staging directory, and then renames that. Returns the directory's name, which is
    /// `<skill.name>.managed` if the user has an entry named `skill.name`.
    pub fn install_skill(&self, skill: &ResolvedSkill, archive: File) -> Result<String, SkillError> {
        let root = self.ensure_root()?;
        let staging_name = generate_temporary_name();
        let result = self.unpack_and_rename(skill, archive, &root, &staging_name);
        if result.is_err() {
            let _ = root.remove_tree(&staging_name);
        }
        result
    }

    /// Removes the directory `name` if it is the runner's, and removes it from the manifest in either case.
    pub fn remove_skill(&self, name: &str) -> io::Result<()> {
        let Some(entry) = self.lock_manifest().directories.get(name).cloned() else {
            return Ok(());
        };
        if let Some(root) = self.open_root_if_exists()?
            && let Ok(directory) = root.open_subdir(name)
            && (entry.directory_id.is_provably_same(directory.read_id()?)
                || hash_directory(&directory).is_ok_and(|digest| digest == entry.digest))
        {
            root.remove_tree(name)?;
        }
        let mut manifest = self.lock_manifest();
        manifest.directories.remove(name);
        manifest.save(&self.manifest_path)
    }

    /// Removes the staging directories that a killed run left.
    pub fn remove_staging_directories(&self) -> io::Result<()> {
        let Some(root) = self.open_root_if_exists()? else {
            return Ok(());
        };
        for name in root.list_names()? {
            let name = name?;
            if name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()) {
                root.remove_tree(name)?;
            }
        }
        Ok(())
    }

    fn unpack_and_rename(
        &self,
        skill: &ResolvedSkill,
        archive: File,
        root: &ConfinedDir,
        staging_name: &str,
    ) -> Result<String, SkillError> {
        let staging_dir = root.ensure_subdir(staging_name)?;
        unpack_archive(archive, &staging_dir)?;
        let directory_id = staging_dir.read_id()?;
        let (digest, metadata_digest) = (hash_directory(&staging_dir)?, hash_metadata(&staging_dir).ok());
        let entry = ManifestEntry { skill: skill.clone(), directory_id, digest, metadata_digest };
        for name in [skill.name.clone(), format!("{}.managed", skill.name)] {
            self.remove_skill(&name)?;
            // Hold the lock from the check to the rename, so that two skills cannot take the same name.
            let mut manifest = self.lock_manifest();
            if !root.contains(&name)? {
                // Save first, so that a kill cannot leave an unlisted directory, which would look like the user's.
                manifest.directories.insert(name.clone(), entry);
                manifest.save(&self.manifest_path)?;
                root.rename(staging_name, root, &name)?;
                return Ok(name);
            }
        }
        Err(SkillError::Occupied(self.get_skill_path(&skill.name)))
    }

    fn ensure_root(&self) -> Result<ConfinedDir, SkillError> {
        ConfinedDir::ensure_trusted(&self.workdir)
            .and_then(|workdir| workdir.ensure_subdir(SKILLS_DIRECTORY_NAME))
            .map_err(|cause| SkillError::UnusableSkillsDirectory {
                path: self.workdir.join(SKILLS_DIRECTORY_NAME),
                cause,
            })
    }

    fn open_root_if_exists(&self) -> io::Result<Option<ConfinedDir>> {
        none_if_not_found(ConfinedDir::ensure_trusted(&self.workdir)?.open_subdir(SKILLS_DIRECTORY_NAME))
    }

    fn lock_manifest(&self) -> MutexGuard<'_, Manifest> {
        self.manifest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
