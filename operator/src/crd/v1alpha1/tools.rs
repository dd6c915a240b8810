//! The options of the built-in tools, and the user's own tools.
//!
//! Unlike the runner's types, these distinguish an omitted field, which is inherited, from one that is empty or false.

use runner_protocol::{CustomTools, Executable, GoDuration, McpServer, ToolsConfig};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolsSpec {
    /// Directories inside `readOnlyRoots` that the file tools may write. Elsewhere, they already reach whatever bash can reach.
    #[schemars(inner(regex(pattern = "^/")))]
    pub allowed_roots: Option<Vec<String>>,

    /// Directories that the file tools may read but not write.
    #[schemars(inner(regex(pattern = "^/")))]
    pub read_only_roots: Option<Vec<String>>,

    /// Adds each call's input to the runner's audit log. Inputs may contain sensitive data. Default: `false`.
    pub log_inputs: Option<bool>,

    /// The longest timeout that a `bash` call can request. Default: `1h`.
    #[schemars(transform = ToolsConfig::MIN_BASH_TIMEOUT.to_transform())]
    pub max_bash_timeout: Option<GoDuration>,
}

impl From<ToolsSpec> for ToolsConfig {
    fn from(spec: ToolsSpec) -> Self {
        Self {
            allowed_roots: spec.allowed_roots.unwrap_or_default(),
            read_only_roots: spec.read_only_roots.unwrap_or_default(),
            log_inputs: spec.log_inputs.unwrap_or_default(),
            max_bash_timeout: spec.max_bash_timeout,
        }
    }
}

// The lists are limited, because the API server multiplies the cost of an item's CEL rules by the maximum length.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CustomToolsSpec {
    /// Programs that run in the sandbox. Each receives the call's input as JSON on stdin, and its stdout is the result.
    #[schemars(length(max = 1024), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub tools: Option<Vec<Executable>>,

    /// MCP servers whose tools the agent can call.
    #[schemars(length(max = 128), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub mcp_servers: Option<Vec<McpServer>>,
}

impl From<CustomToolsSpec> for CustomTools {
    fn from(spec: CustomToolsSpec) -> Self {
        Self { executables: spec.tools.unwrap_or_default(), mcp_servers: spec.mcp_servers.unwrap_or_default() }
    }
}
