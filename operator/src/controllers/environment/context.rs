//! The context of the environment controller and its tasks.

use std::sync::Arc;

use super::registry::Registry;
use crate::{context::Context, controllers::session::SessionController};

pub struct EnvironmentContext {
    pub operator: Arc<Context>,
    pub registry: Arc<Registry>,
    pub sessions: Arc<SessionController>,
}

impl EnvironmentContext {
    pub fn new(operator: Arc<Context>) -> Self {
        let registry = Arc::new(Registry::new(operator.clone()));
        Self { sessions: SessionController::new(operator.clone(), registry.clone()), operator, registry }
    }
}
