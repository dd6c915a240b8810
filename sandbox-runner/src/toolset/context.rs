//! The resources behind a session's standard tools: the tool server, the memory stores and the skills.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use agents_api::{Block, Client, Session, ToolCall, ToolOutput};
use runner_protocol::{Problem, ProblemReason};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tool_protocol::bash::get_timeout_extension;
use tool_protocol::input::ToolInput;
use tool_protocol::paths::normalize_path;
use tool_protocol::{CallRequest, CallStatus, FileChange, SessionConfig};

use super::directories::{Directories, resolve_roots};
use super::error::SetupError;
use super::options::ToolOptions;
use super::shell_store::ShellStore;
use super::unavailable::UnavailableComponents;
use crate::memory::{
    CallGuard, CallKind, MemoryOptions, MountLifetime, OutputSource, SessionMemory, Shutdown, UnavailableStore,
    UnsavedFile,
};
use crate::skills::{InstalledSkills, install_skills};
use crate::tool_client::{ToolClient, ToolResult};

/// Whether a session is likely to need a tool soon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SessionActivity {
    Active,
    Idle,
}

/// One session's workdir, shells, skills and memory stores.
pub struct ToolContext {
    client: Client,
    session: Session,
    options: ToolOptions,
    directories: Directories,
    tool_client: ToolClient,
    memory: SessionMemory,
    /// `None` until the skills are installed, and after [`Self::close`].
    skills: Mutex<Option<InstalledSkills>>,
    /// The task that saves the shells' states, if they are kept for the next run.
    shell_writer: Mutex<Option<JoinHandle<()>>>,
    custom_tool_names: OnceLock<Vec<String>>,
    unavailable_components: UnavailableComponents,
    /// Why no tool may execute. Each call is answered with this error, so that the session does not hang.
    setup_error: OnceLock<SetupError>,
}

impl ToolContext {
    /// Starts the tool server, installs the session's skills and mounts its memory stores. If the session has memory
    /// stores, `client` must hold the sessions token. Call [`ToolContext::close`] when the run has ended.
    ///
    /// A skill or a memory store that fails is not an error. The agent is told, and it is retried in the background.
    pub async fn open(client: Client, session: Session, options: ToolOptions) -> Result<Arc<Self>, SetupError> {
        let directories = Directories::create(&options)?;
        let tool_client = ToolClient::spawn(&options.tool_server);
        let context = Self::new(client, session, options, directories, tool_client);
        tokio::join!(context.download_resources(), context.configure_tool_server());
        match context.setup_error().cloned() {
            None => Ok(context),
            Some(error) => {
                context.close(Shutdown::Unclean).await;
                Err(error)
            }
        }
    }

    /// Returns the session as it was when the run started.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Returns the absolute path of the workdir.
    pub fn workdir(&self) -> &Path {
        &self.directories.workdir
    }

    /// Returns the session's memory stores that are not mounted at present.
    pub fn unavailable_memory_stores(&self) -> Vec<UnavailableStore> {
        self.memory.list_unavailable_stores()
    }

    /// Terminates every process of the tools and uploads the memory stores' changes.
    ///
    /// [`Shutdown::Clean`], or `true`, states that no call was interrupted, so a memory file that is missing was
    /// deleted on purpose. Returns the memory files that could not be uploaded, which stay on disk.
    pub async fn close(&self, shutdown: impl Into<Shutdown>) -> Vec<UnsavedFile> {
        let shutdown = shutdown.into();
        self.tool_client.shutdown().await;
        let shell_writer = self.lock_shell_writer().take();
        if let Some(shell_writer) = shell_writer {
            let _ = shell_writer.await;
        }
        let skills = self.lock_skills().take();
        if let Some(mut skills) = skills {
            skills.stop_retries().await;
            if self.options.download_lifetime == MountLifetime::Run {
                skills.remove_all().await;
            }
        }
        self.memory.unmount_stores(if self.setup_error().is_none() { shutdown } else { Shutdown::Unclean }).await
    }

    /// Does no I/O, so the caller has a context that it can close at any point of the preparation.
    pub(crate) fn new(
        client: Client,
        session: Session,
        options: ToolOptions,
        directories: Directories,
        tool_client: ToolClient,
    ) -> Arc<Self> {
        let memory_options = MemoryOptions {
            session_id: session.id.clone(),
            workdir: directories.workdir.clone(),
            state_dir: directories.state_dir.clone(),
            read_only_store_dir: options.read_only_store_dir.clone(),
            sync_interval: options.memory_sync_interval,
            sync_deletions: options.memory_sync_deletions,
            mount_lifetime: options.download_lifetime,
        };
        let memory = SessionMemory::new(&client, &session, &memory_options);
        Arc::new(Self {
            unavailable_components: UnavailableComponents::new(&session, tool_client.clone()),
            client,
            session,
            options,
            directories,
            tool_client,
            memory,
            skills: Mutex::default(),
            shell_writer: Mutex::default(),
            custom_tool_names: OnceLock::new(),
            setup_error: OnceLock::new(),
        })
    }

    pub(crate) fn state_dir(&self) -> &Path {
        &self.directories.state_dir
    }

    /// Installs the skills and mounts the memory stores, concurrently.
    pub(crate) async fn download_resources(&self) {
        let install = async {
            let skills = install_skills(&self.client, &self.session, self.workdir(), self.state_dir()).await;
            *self.lock_skills() = Some(skills);
        };
        tokio::join!(install, self.memory.mount_stores());
    }

    /// Reports every memory store as unavailable, because the client has no sessions token.
    pub(crate) fn disable_memory_stores(&self) {
        self.memory.disable_stores();
    }

    /// Waits for the tool server and configures it, which starts the user's MCP servers.
    pub(crate) async fn configure_tool_server(&self) {
        let roots = resolve_roots(&self.options).chain(self.memory.roots().cloned()).collect();
        let custom_tools = &self.options.custom_tools;
        let mut config = SessionConfig {
            workdir: self.workdir().to_owned(),
            roots,
            custom_tools: custom_tools.clone(),
            max_bash_timeout: Some(self.options.max_bash_timeout),
            limits: self.options.limits,
            shell_states: Vec::new(),
        };
        if self.options.download_lifetime == MountLifetime::Session {
            let store = ShellStore::load(self.state_dir(), &self.session.id);
            config.shell_states = store.states().to_vec();
            *self.lock_shell_writer() = Some(store.spawn_writer(&self.tool_client));
        }
        let names = self.tool_client.configure(config).await.unwrap_or_else(|error| {
            self.record_setup_error(error.into());
            // Calls of these tools must still be answered, with the setup error.
            custom_tools.declared_names().map(str::to_owned).collect()
        });
        self.custom_tool_names.get_or_init(|| names);
    }

    /// Disables all tools. Only the first error is kept.
    pub(crate) fn record_setup_error(&self, error: SetupError) {
        tracing::error!(%error, "tool setup failed; every tool call will be answered with this error");
        self.setup_error.get_or_init(|| error);
    }

    pub(crate) fn setup_error(&self) -> Option<&SetupError> {
        self.setup_error.get()
    }

    /// Returns a problem for each kind of component that is unavailable at present. Call it before [`Self::close`].
    pub(crate) fn list_problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        if let Some(message) = self.lock_skills().as_ref().and_then(InstalledSkills::format_problems) {
            problems.push(Problem { reason: ProblemReason::SkillsMissing, message });
        }
        let stores: Vec<_> = self.unavailable_memory_stores().iter().map(ToString::to_string).collect();
        if !stores.is_empty() {
            problems.push(Problem { reason: ProblemReason::MemoryUnavailable, message: stores.join("; ") });
        }
        problems.extend(self.unavailable_components.list_problems());
        problems
    }

    /// Returns the notes about components that the agent has not received yet.
    pub(super) fn take_notes(&self) -> Vec<String> {
        let mut notes = self.lock_skills().as_ref().map(InstalledSkills::take_notes).unwrap_or_default();
        notes.extend(self.unavailable_components.take_notes());
        notes
    }

    pub(super) fn handles_call(&self, call: &ToolCall) -> bool {
        let is_declared = || self.custom_tool_names.get().is_some_and(|names| names.contains(&call.name));
        call.is_builtin() || (call.is_custom() && (is_declared() || self.tool_client.may_serve_mcp_tool(&call.name)))
    }

    /// Returns how much longer than other calls `call` may execute, which is zero except for a `bash` call.
    pub(super) fn get_timeout_extension(&self, call: &ToolCall) -> Duration {
        let is_bash = call.is_builtin() && call.name == "bash";
        if is_bash { get_timeout_extension(&call.input, self.options.max_bash_timeout) } else { Duration::ZERO }
    }

    /// Returns `None` if `cancel` was cancelled before the tool started.
    pub(super) async fn call_tool(&self, call: &ToolCall, cancel: CancellationToken) -> Option<ToolResult> {
        if let Some(error) = self.setup_error() {
            let message = format!("This call was not run, and no other will be in this turn: {error}");
            return Some(ToolOutput::error(message).into());
        }
        let kind = if call.is_custom() || call.name == "bash" { CallKind::Command } else { CallKind::FileTool };
        let call_guard = cancel.run_until_cancelled(self.memory.before_call(kind, call.thread_id.clone())).await?;
        let mut result = match self.call_memory_file_tool(&call_guard, call).await {
            Some(output) => output.into(),
            None => self.tool_client.call_tool(build_call_request(call), cancel).await,
        };
        self.record_output(&call_guard, call, &result).await;
        if let Some(note) = self.memory.after_call(call_guard, result.status).await {
            result.output.append_note(&note);
        }
        Some(result)
    }

    pub(super) fn close_thread(&self, thread_id: &str) {
        self.tool_client.close_thread(thread_id);
    }

    pub(super) fn set_session_activity(&self, activity: SessionActivity) {
        match activity {
            SessionActivity::Active => self.memory.on_session_active(),
            SessionActivity::Idle => self.memory.on_session_idle(),
        }
    }

    /// Answers the call of a file tool in a memory store that is not mounted, and executes a `write` or `edit` call in
    /// one that is: the change is uploaded before it is written to disk, which needs a token that the tool server does
    /// not have. Returns `None` for any other call.
    async fn call_memory_file_tool(&self, call_guard: &CallGuard, call: &ToolCall) -> Option<ToolOutput> {
        if call_guard.kind != CallKind::FileTool || self.memory.roots().next().is_none() {
            return None;
        }
        let Some(change) = FileChange::parse(&call.name, &call.input) else {
            let store = self.memory.find_unavailable_store(&self.resolve_input_path(call)?)?;
            return Some(ToolOutput::error(format!("{}: {store}", call.name)));
        };
        let path = change.resolve_path(self.workdir());
        if !self.memory.contains_path(&path) {
            return None;
        }
        Some(match self.memory.write_file(call_guard, &path, change).await {
            Ok(message) => ToolOutput::text(message),
            Err(error) => ToolOutput::error(error.to_string()),
        })
    }

    /// Tells the memory stores what `result` shows to the agent.
    async fn record_output(&self, call_guard: &CallGuard, call: &ToolCall, result: &ToolResult) {
        let is_command = call_guard.kind == CallKind::Command;
        let shows_content = is_command || (matches!(call.name.as_str(), "read" | "grep") && !result.output.is_error);
        // The result of an interrupted call may never be posted.
        if !shows_content || result.status == CallStatus::Interrupted {
            return;
        }
        let describe_output = || {
            let read_path = if !is_command && call.name == "read" { self.resolve_input_path(call) } else { None };
            let source = read_path.map_or_else(|| OutputSource::Input(call.input.get().to_owned()), OutputSource::File);
            let texts = result.output.content.iter().filter_map(|block| match block {
                Block::Text { text } => Some(text.as_str()),
                _ => None,
            });
            (source, texts.collect::<Vec<_>>().join("\n"))
        };
        self.memory.record_output(call_guard, describe_output).await;
    }

    /// Returns the absolute path that a call of `read`, `glob` or `grep` names.
    fn resolve_input_path(&self, call: &ToolCall) -> Option<PathBuf> {
        let field_name = if call.name == "read" { "file_path" } else { "path" };
        let path: String = ToolInput::parse(&call.input).ok()?.get_optional(field_name).ok()??;
        Some(normalize_path(self.workdir(), path))
    }

    fn lock_shell_writer(&self) -> MutexGuard<'_, Option<JoinHandle<()>>> {
        self.shell_writer.lock().expect("no code panics while it holds the lock")
    }

    fn lock_skills(&self) -> MutexGuard<'_, Option<InstalledSkills>> {
        self.skills.lock().expect("no code panics while it holds the lock")
    }
}

/// Lets [`ToolContext::close`] take "the run ended cleanly" as a `bool`.
impl From<bool> for Shutdown {
    fn from(is_clean: bool) -> Self {
        if is_clean { Self::Clean } else { Self::Unclean }
    }
}

fn build_call_request(call: &ToolCall) -> CallRequest {
    CallRequest {
        name: call.name.clone(),
        input: call.input.clone(),
        is_custom: call.is_custom(),
        thread_id: call.thread_id.clone(),
    }
}
