//! The state that the HTTP handlers share.

use std::sync::{Arc, OnceLock};

use crate::controllers::Controllers;

/// Set once the caches are filled. That can take longer than the liveness probe allows, so the servers start first.
pub type ServerState = Arc<OnceLock<Arc<Controllers>>>;
