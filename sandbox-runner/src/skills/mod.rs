//! Installs a session's skills in `<workdir>/skills/<name>/`. `docs/skills.md` specifies the behaviour.
//!
//! | Module | Purpose |
//! |---|---|
//! | `session` | [`install_skills`]: installs a session's skills, retries those that failed, and tells the agent |
//! | `install` | Resolves each skill's version, and installs those that are not already there |
//! | `download` | Fetches versions and archives from the API |
//! | `directory` | Adds skills to the `skills` directory and removes them, without touching the user's files |
//! | `manifest` | The state file that lists the directories that the runner installed |
//! | `archive` | Validates and unpacks a zip archive |
//! | `digest` | Hashes a directory tree, to detect that an installed skill was modified |

mod archive;
mod digest;
mod directory;
mod download;
mod error;
mod install;
mod manifest;
mod session;

pub use self::session::{InstalledSkills, install_skills};
