//! The operator's Kubernetes API: the custom resources, and the labels, annotations and reasons that it writes.
//!
//! This module imports nothing else of the operator.

mod labels;
mod manifest;
mod reason;
pub mod v1alpha1;

pub use labels::{annotation, label};
pub use manifest::render_crds_yaml;
pub use reason::{Reason, StatusReason};
pub use v1alpha1::*;
