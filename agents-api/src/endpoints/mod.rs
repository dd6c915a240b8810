//! One module for each group of endpoints. Each adds methods to `Client` and defines their request and response types.

mod application;
pub(crate) mod history;
pub(crate) mod memory;
mod result;
pub(crate) mod session;
pub(crate) mod skill;
pub(crate) mod stream;
pub(crate) mod work;
