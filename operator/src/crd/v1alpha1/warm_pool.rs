//! The size of a pool of Pods that are started in advance.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, KubeSchema, Serialize)]
#[x_kube(validation = Rule::new("!has(self.maxSize) || !has(self.size) || self.maxSize >= self.size").message("maxSize must be at least size"))]
#[serde(rename_all = "camelCase")]
pub struct WarmPool {
    /// The number of Pods to keep ready. Default: `0`.
    #[schemars(range(max = 1000))]
    pub size: Option<u32>,

    /// Lets the pool grow up to this size, to match the number of new sessions in the last minute.
    #[schemars(range(max = 1000))]
    pub max_size: Option<u32>,
}

impl WarmPool {
    /// `size`, with its default applied.
    pub fn size(&self) -> u32 {
        self.size.unwrap_or(0)
    }
}
