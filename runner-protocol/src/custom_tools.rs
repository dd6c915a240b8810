//! The custom tools that a user declares: executables and MCP servers.

use std::{collections::HashSet, fmt, time::Duration};

use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Deserializer, Serialize};
use url::Url;

use crate::{
    duration::{CEL_DURATION, CEL_HAS_DAYS, GoDuration, add_duration_rule},
    validation::{ConfigError, ValidationError, add_command_rules, deserialize_strictly, validate_command},
};

/// The names that the API accepts for tools. No agent could call a tool with any other name.
const NAME_PATTERN: &str = "^[A-Za-z0-9_-]+$";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// The largest timeout that a declaration may set. It must stay below the runner's own timeout for a call.
const MAX_TIMEOUT: Duration = Duration::from_mins(5);
const EMPTY_TOOLS_MESSAGE: &str = "tools is empty; omit it to serve all of the server's tools";

/// Declarations of executables and MCP servers. The default declares none.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CustomTools {
    /// Programs that run in the sandbox. Each receives the call's input as JSON on stdin, and its stdout is the result.
    #[serde(rename = "tools", deserialize_with = "deserialize_nullable_list")]
    pub executables: Vec<Executable>,

    /// MCP servers whose tools the agent can call.
    #[serde(deserialize_with = "deserialize_nullable_list")]
    pub mcp_servers: Vec<McpServer>,
}

impl CustomTools {
    /// Parses and validates declarations in YAML or JSON. An empty document declares nothing.
    ///
    /// ```
    /// # use runner_protocol::CustomTools;
    /// let tools = CustomTools::parse("tools: [{name: count, command: [wc, -c], timeout: 5s}]")?;
    /// assert!(tools.declared_names().eq(["count"]));
    /// # Ok::<(), runner_protocol::ConfigError>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let deserializer = serde_yaml::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        let tools = deserialize_strictly::<Option<Self>>(deserializer)?.unwrap_or_default();
        tools.validate()?;
        Ok(tools)
    }

    /// The tool names that are known without connecting to an MCP server.
    pub fn declared_names(&self) -> impl Iterator<Item = &str> {
        let server_tools = self.mcp_servers.iter().flat_map(|server| server.tools.iter().flatten());
        self.executables.iter().map(|executable| &executable.name).chain(server_tools).map(String::as_str)
    }

    /// Checks every declaration, and that no name is declared twice.
    pub fn validate(&self) -> Result<(), ValidationError> {
        let mut tool_names = NameSet::new("tool");
        for (index, executable) in self.executables.iter().enumerate() {
            let path = format!("tools[{index}]");
            executable.validate().map_err(|error| add_subject(error, "tool", &executable.name).nested_in(&path))?;
            tool_names.insert(&executable.name, format!("{path}.name"))?;
        }
        let mut server_names = NameSet::new("MCP server");
        for (index, server) in self.mcp_servers.iter().enumerate() {
            let path = format!("mcpServers[{index}]");
            server.validate().map_err(|error| add_subject(error, "MCP server", &server.name).nested_in(&path))?;
            server_names.insert(&server.name, format!("{path}.name"))?;
            for (tool_index, name) in server.tools.iter().flatten().enumerate() {
                tool_names.insert(name, format!("{path}.tools[{tool_index}]"))?;
            }
        }
        Ok(())
    }
}

/// A program that implements one custom tool.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Executable {
    /// The tool's name, as the agent declares it.
    #[schemars(length(max = 128), regex(pattern = NAME_PATTERN))]
    pub name: String,

    /// The program and its arguments. They are not interpreted by a shell.
    #[schemars(transform = add_command_rules)]
    pub command: Vec<String>,

    /// The timeout of one call, at most `5m`. Default: `60s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = add_timeout_rule)]
    pub timeout: Option<GoDuration>,
}

impl Executable {
    /// The timeout of one call, with the default applied.
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, GoDuration::get)
    }

    fn validate(&self) -> Result<(), ValidationError> {
        validate_command(&self.command)?;
        validate_timeout(self.timeout())
    }
}

/// An MCP server that provides custom tools.
#[derive(Clone, Deserialize, JsonSchema, PartialEq, Serialize)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.command) != has(self.url)", "message": "exactly one of command and url must be set"}
]))]
pub struct McpServer {
    /// The server's name in logs and error messages.
    #[schemars(length(max = 128), regex(pattern = NAME_PATTERN))]
    pub name: String,

    /// The program and arguments of a server that uses the stdio transport. It runs in the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = add_command_rules)]
    pub command: Option<Vec<String>>,

    /// The URL of a server that uses the streamable HTTP transport, such as a sidecar at `http://127.0.0.1:8000/mcp`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048), regex(pattern = r"^https?://\S+$"))]
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "!self.matches('^https?://[^/?#]*@')", "message": "url must not contain a user name or password"}
    ]))]
    pub url: Option<String>,

    /// The names of the tools to serve. Default: all of the server's tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(inner(length(max = 128), regex(pattern = NAME_PATTERN)))]
    #[schemars(extend("x-kubernetes-list-type" = "set", "x-kubernetes-validations" = [
        {"rule": "size(self) > 0", "message": EMPTY_TOOLS_MESSAGE}
    ]))]
    pub tools: Option<Vec<String>>,

    /// The timeout of one call, at most `5m`. Default: `60s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = add_timeout_rule)]
    pub timeout: Option<GoDuration>,
}

/// How to connect to an [`McpServer`]. It has no `Debug`, because some services put a token in the URL.
pub enum McpTransport<'a> {
    /// Start this program with these arguments, and use its stdin and stdout.
    Stdio(&'a [String]),
    /// Use streamable HTTP at this URL.
    Http(Url),
}

impl McpServer {
    /// The timeout of one call, with the default applied.
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, GoDuration::get)
    }

    /// The transport that `command` or `url` selects. It cannot fail once [`CustomTools::validate`] has passed.
    pub fn transport(&self) -> Result<McpTransport<'_>, ValidationError> {
        match (&self.command, &self.url) {
            (Some(command), None) => validate_command(command).map(|()| McpTransport::Stdio(command)),
            (None, Some(url)) => parse_server_url(url).map(McpTransport::Http),
            _ => Err(ValidationError::new("command", "set exactly one of command and url")),
        }
    }

    fn validate(&self) -> Result<(), ValidationError> {
        self.transport()?;
        if self.tools.as_ref().is_some_and(Vec::is_empty) {
            return Err(ValidationError::new("tools", EMPTY_TOOLS_MESSAGE));
        }
        validate_timeout(self.timeout())
    }
}

impl fmt::Debug for McpServer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `url` is omitted, because some services put a token in it.
        formatter
            .debug_struct("McpServer")
            .field("name", &self.name)
            .field("command", &self.command)
            .field("tools", &self.tools)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// The names of one kind of declaration, which must match [`NAME_PATTERN`] and be unique.
struct NameSet<'a> {
    kind: &'static str,
    names: HashSet<&'a str>,
}

impl<'a> NameSet<'a> {
    fn new(kind: &'static str) -> Self {
        Self { kind, names: HashSet::new() }
    }

    fn insert(&mut self, name: &'a str, field: String) -> Result<(), ValidationError> {
        let kind = self.kind;
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')) {
            let message = format!("the {kind} name {name:?} must be made of ASCII letters, digits, _ and -");
            return Err(ValidationError::new(field, message));
        }
        if !self.names.insert(name) {
            return Err(ValidationError::new(field, format!("the {kind} {name:?} is declared twice")));
        }
        Ok(())
    }
}

/// Names the declaration in the message. An index alone is not enough once the operator has merged its defaults in.
fn add_subject(error: ValidationError, kind: &str, name: &str) -> ValidationError {
    ValidationError { message: format!("{kind} {name:?}: {}", error.message), ..error }
}

/// The errors do not quote `text`, which may contain a credential.
fn parse_server_url(text: &str) -> Result<Url, ValidationError> {
    let url = Url::parse(text).map_err(|error| ValidationError::new("url", format!("url is not valid: {error}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(ValidationError::new("url", "url must start with http:// or https://"));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(ValidationError::new("url", "url must not contain a user name or password"));
    }
    Ok(url)
}

fn validate_timeout(timeout: Duration) -> Result<(), ValidationError> {
    if timeout.is_zero() || timeout > MAX_TIMEOUT {
        return Err(ValidationError::new("timeout", format!("timeout {timeout:?} must be above 0 and at most 5m")));
    }
    Ok(())
}

/// The CRD's form of [`validate_timeout`].
fn add_timeout_rule(schema: &mut Schema) {
    let condition = format!(
        "(self.matches('[1-9]') && !{CEL_HAS_DAYS} && {CEL_DURATION} <= duration('{}s'))",
        MAX_TIMEOUT.as_secs()
    );
    add_duration_rule(schema, &condition, "timeout must be above 0 and at most 5m");
}

/// Reads `null`, which is what a YAML key without a value means, as an empty list.
fn deserialize_nullable_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_documents_parse_to_the_same_value() {
        let yaml = "tools:\n  - name: a\n    command: [sleep, 1]\n    timeout: 1m30s\n";
        let expected = CustomTools::parse(yaml).unwrap();
        assert_ne!(expected, CustomTools::default());
        for variant in [
            format!("\u{feff}{}", yaml.replace('\n', "\r\n")),
            format!("# Ours\n---\n{yaml}mcpServers:\n\n"),
            "{\n\t\"tools\": [{\"name\": \"a\", \"command\": [\"sleep\", \"1\"], \"timeout\": \"90s\"}]\n}".into(),
        ] {
            assert_eq!(CustomTools::parse(&variant).unwrap(), expected, "{variant}");
        }
        for empty in ["", "\n", "# nothing yet\n", "{}"] {
            assert_eq!(CustomTools::parse(empty).unwrap(), CustomTools::default());
        }
    }

    #[test]
    fn an_invalid_declaration_is_rejected_with_its_cause() {
        for (text, expected) in [
            ("tool: []", "unknown field `tool`"),
            ("tools: [{name: a, comand: [x]}]", "unknown field `tools.0.comand`"),
            ("tools: [{name: a, command: ls -l}]", "tools[0].command"),
            ("tools: [{name: a, command: []}]", "tools[0].command: tool \"a\": command must name"),
            (r#"tools: [{name: a, command: [x, "\0"]}]"#, "must not contain a NUL"),
            ("tools: [{name: 'a b', command: [x]}]", "must be made of"),
            ("tools: [{name: zählen, command: [x]}]", "must be made of"),
            ("tools: [{name: a, command: [x], timeout: 60}]", "such as 30s"),
            ("tools: [{name: a, command: [x], timeout: 1h}]", "at most 5m"),
            ("tools: [{name: a, command: [x], timeout: 0s}]", "above 0"),
            ("mcpServers: [{name: s}]", "exactly one of command and url"),
            ("mcpServers: [{name: s, url: 'localhost:80'}]", "http://"),
            ("mcpServers: [{name: s, url: 'http://u:p@localhost'}]", "password"),
            ("mcpServers: [{name: s, command: [x], tools: []}]", "tools is empty"),
            (
                "{tools: [{name: a, command: [x]}], mcpServers: [{name: s, command: [x], tools: [a]}]}",
                "mcpServers[0].tools[0]: the tool \"a\" is declared twice",
            ),
        ] {
            let message = CustomTools::parse(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }

    #[test]
    fn debug_output_omits_the_url() {
        let tools = CustomTools::parse("mcpServers: [{name: s, url: 'http://localhost/?token=abc'}]").unwrap();
        assert!(!format!("{tools:?}").contains("token"));
    }
}
