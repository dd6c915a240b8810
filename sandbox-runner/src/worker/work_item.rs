//! The IDs and the secret of a work item.

use agents_api::Work;
use secrecy::SecretString;

/// An acked work item, reduced to what a worker needs to serve it.
#[derive(Clone, Debug)]
pub struct WorkItem {
    /// The environment whose queue held the work item.
    pub environment_id: String,
    /// The work item's ID.
    pub work_id: String,
    /// The session to serve. It is `None` for other work, such as a health check, which is only stopped.
    pub session_id: Option<String>,
    /// The work secret. If it contains no sessions token, the worker uses its own credential.
    pub secret: Option<SecretString>,
}

impl From<Work> for WorkItem {
    fn from(work: Work) -> Self {
        Self {
            session_id: work.session_id().map(str::to_owned),
            environment_id: work.environment_id,
            work_id: work.id,
            secret: work.secret,
        }
    }
}
