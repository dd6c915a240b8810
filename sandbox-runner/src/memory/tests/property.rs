//! Random reads, edits, deletes, kills and network faults. Set `MEMORY_SEEDS=<start>..<end>` to run other seeds.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::mpsc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tool_protocol::CallStatus;

use super::fake_store::{FakeStore, InjectedFault, do_paths_overlap};
use super::fixture::{
    Files, Host, TestSession, call_bash, call_bash_with_output, get_mount_error, sleep_secs, start_command,
};
use crate::memory::activity::{CallKind, Shutdown};
use crate::memory::options::MountLifetime;
use crate::memory::seen::OutputSource;

/// `d` is sometimes a file and sometimes a directory.
const PATHS: [&str; 5] = ["a.md", "b.md", "d", "d/c.md", "d/e/f.md"];

fn for_each_seed(scenario: impl AsyncFn(u64)) {
    let seed_range = std::env::var("MEMORY_SEEDS").unwrap_or("0..60".into());
    let (start, end) = seed_range.split_once("..").unwrap();
    for seed in start.parse().unwrap()..end.parse().unwrap() {
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .max_blocking_threads(1)
            .on_thread_start(move || fastrand::seed(seed))
            .build()
            .unwrap();
        runtime.block_on(scenario(seed));
    }
}

/// Returns the files once the only blocking thread is idle. No sync changes them until the caller's next `await`.
fn read_settled_files(host: &Host) -> Files {
    let (sender, receiver) = mpsc::channel();
    tokio::task::spawn_blocking(move || sender.send(()));
    receiver.recv().unwrap();
    host.read_files()
}

/// Whether the store may apply a request after the client has timed out and sent later ones.
#[derive(Clone, Copy, PartialEq)]
enum RequestOrder {
    Preserved,
    Reordered,
}

fn inject_random_faults(store: &FakeStore, mut rng: Rng, order: RequestOrder) {
    store.inject_faults(move |_| match rng.u8(..20) {
        0..2 => Some(InjectedFault::ErrorStatus(503)),
        2..6 => Some(InjectedFault::ResponseLost),
        6 if order == RequestOrder::Reordered => {
            Some(InjectedFault::DelayedRequest(Duration::from_secs(rng.u64(..40))))
        }
        _ => None,
    });
}

/// Chooses a delay on the scale of one request, of the sync interval, or of the delete delay.
fn choose_delay(rng: &mut Rng) -> Duration {
    let max_millis = rng.choice([100, 100, 20_000, 50_000]).unwrap();
    Duration::from_millis(rng.u64(..max_millis))
}

/// Removes the files at, above and below `path`, and returns their texts.
fn remove_overlapping_files(host: &Host, path: &str) -> Vec<String> {
    let mut overlapping_files = read_settled_files(host);
    overlapping_files.retain(|other_path, _| do_paths_overlap(other_path, path));
    for other_path in overlapping_files.keys() {
        host.remove_file(other_path);
    }
    let _ = fs::remove_dir_all(host.resolve_path(path));
    overlapping_files.into_values().collect()
}

/// Ends a run by an unmount, a kill during the unmount or a kill, and starts the next run.
async fn restart_run(host: &Host, store: &FakeStore, session: TestSession, rng: &mut Rng) -> TestSession {
    match rng.u8(..4) {
        0 => drop(session.unmount_stores(if rng.bool() { Shutdown::Clean } else { Shutdown::Unclean }).await),
        1 => drop(timeout(Duration::from_millis(rng.u64(..150)), session.unmount_stores(Shutdown::Clean)).await),
        _ => {}
    }
    drop(session);
    if rng.u8(..4) == 0 {
        let killed_session = host.create_session(store);
        let _ = timeout(Duration::from_millis(rng.u64(..250)), killed_session.mount_stores()).await;
    }
    start_run_with_retries(host, store).await
}

/// With this many faults, the first attempt to mount occasionally fails.
async fn start_run_with_retries(host: &Host, store: &FakeStore) -> TestSession {
    let session = host.attempt_mount(store).await;
    while get_mount_error(&session).is_some() {
        sleep(Duration::from_millis(10)).await;
    }
    session
}

/// Repeats runs until one leaves nothing unsaved. The store must have no faults.
async fn run_until_saved(host: &Host, store: &FakeStore, seed: u64) {
    for _ in 0..5 {
        if host.complete_run(store).await.is_empty() {
            return;
        }
    }
    panic!("seed {seed}: {:?} is never saved", host.read_files());
}

/// The lines that the agents wrote. Each call adds one unique line.
#[derive(Default)]
struct WriteHistory {
    /// The tool call that wrote it succeeded.
    acknowledged: BTreeSet<String>,
    /// An agent that had read or written it replaced or deleted it.
    superseded: BTreeSet<String>,
}

/// An agent knows only what its own calls showed or wrote, whatever a sync has put on disk since.
struct Agent<'a> {
    host: &'a Host,
    history: &'a RefCell<WriteHistory>,
    rng: Rng,
    /// What the agent believes each file to hold.
    expected_texts: BTreeMap<String, String>,
    known_lines: BTreeSet<String>,
}

impl Agent<'_> {
    fn learn_text(&mut self, path: &str, text: &str) {
        self.known_lines.extend(text.lines().map(str::to_owned));
        self.expected_texts.insert(path.to_owned(), text.to_owned());
    }

    /// Records that the agent replaces `old_texts` with `new_text`, on purpose only for the lines that it knows.
    fn supersede_known_lines(&self, old_texts: &[String], new_text: &str) {
        let old_lines = old_texts.iter().flat_map(|text| text.lines());
        let dropped_lines = old_lines.filter(|line| self.known_lines.contains(*line) && !new_text.contains(line));
        self.history.borrow_mut().superseded.extend(dropped_lines.map(str::to_owned));
    }

    /// Makes one random tool call that reads `path`, deletes it, or adds `new_line` to it.
    async fn make_random_call(&mut self, session: &TestSession, path: &str, new_line: String) {
        let expected_text = self.expected_texts.get(path).cloned().unwrap_or_default();
        let kept_lines = expected_text.lines().filter(|_| self.rng.u8(..4) > 0);
        let new_text: String = kept_lines.chain([new_line.as_str()]).map(|line| format!("{line}\n")).collect();
        self.known_lines.insert(new_line.clone());
        let is_acknowledged = match self.rng.u8(..14) {
            0..4 => return self.read_file(session, path).await,
            4..7 => {
                let file_text = read_settled_files(self.host).remove(path).unwrap_or_default();
                self.supersede_known_lines(&[expected_text, file_text], &new_text);
                self.learn_text(path, &new_text);
                self.host.call_write_tool(session, path, &new_text).await.is_ok()
            }
            7 => {
                let old_line = expected_text.lines().next().unwrap_or("no such line");
                self.host.call_edit_tool(session, path, old_line, &format!("{old_line}\n{new_line}")).await.is_ok()
            }
            8..11 => return self.run_command(session, path, FileCommand::Overwrite(new_text), new_line).await,
            11..13 => return self.run_command(session, path, FileCommand::Append, new_line).await,
            _ => return self.run_command(session, path, FileCommand::Remove, new_line).await,
        };
        if is_acknowledged {
            self.history.borrow_mut().acknowledged.insert(new_line);
        }
    }

    async fn read_file(&mut self, session: &TestSession, path: &str) {
        let (kind, source) = if self.rng.bool() {
            (CallKind::FileTool, OutputSource::File(self.host.resolve_path(path)))
        } else {
            (CallKind::Command, OutputSource::Input(format!("cat {path}")))
        };
        let call = session.before_call(kind, None).await;
        let text = read_settled_files(self.host).remove(path).unwrap_or_default();
        self.learn_text(path, &text);
        session.record_output(&call, || (source, text)).await;
        session.after_call(call, CallStatus::Completed).await;
    }

    async fn run_command(&mut self, session: &TestSession, path: &str, command: FileCommand, new_line: String) {
        // Only the periodic sync detects the change of a background job.
        let is_background_job = self.rng.u8(..4) == 0;
        let call = if is_background_job { None } else { Some(start_command(session).await) };
        let new_text = match command {
            FileCommand::Overwrite(text) => {
                self.learn_text(path, &text);
                Some(text)
            }
            FileCommand::Append => {
                Some(format!("{}{new_line}\n", read_settled_files(self.host).remove(path).unwrap_or_default()))
            }
            FileCommand::Remove => None,
        };
        self.supersede_known_lines(&remove_overlapping_files(self.host, path), new_text.as_deref().unwrap_or_default());
        if let Some(text) = new_text {
            self.host.write_file(path, text);
            self.history.borrow_mut().acknowledged.insert(new_line);
        }
        if let Some(call) = call {
            let status = if self.rng.u8(..8) == 0 { CallStatus::Interrupted } else { CallStatus::Completed };
            session.after_call(call, status).await;
        }
    }
}

enum FileCommand {
    Overwrite(String),
    Append,
    Remove,
}

async fn simulate_agent(host: &Host, store: &FakeStore, history: &RefCell<WriteHistory>, index: usize, mut rng: Rng) {
    let mut session = start_run_with_retries(host, store).await;
    let mut agent =
        Agent { host, history, rng: rng.fork(), expected_texts: BTreeMap::new(), known_lines: BTreeSet::new() };
    // What predates the session is not another session's concurrent edit, so the agent may replace it unread.
    for (path, text) in read_settled_files(host) {
        agent.learn_text(&path, &text);
    }
    for step in 0..30 {
        let new_line = format!("written by agent {index} at step {step}.");
        let existing_path = rng.choice(read_settled_files(host).into_keys().collect::<Vec<_>>());
        let fixed_path = rng.choice(PATHS).unwrap().to_owned();
        let path = existing_path.filter(|_| rng.u8(..3) == 0).unwrap_or(fixed_path);
        // One call in six may be killed while it runs.
        let kill_after = Duration::from_millis(if rng.u8(..6) == 0 { rng.u64(..90) } else { 99_000 });
        let was_killed = timeout(kill_after, agent.make_random_call(&session, &path, new_line)).await.is_err();
        if !was_killed {
            sleep(choose_delay(&mut rng)).await;
        }
        if was_killed || rng.u8(..8) == 0 {
            session = restart_run(host, store, session, &mut rng).await;
        }
    }
}

#[test]
fn acknowledged_line_is_lost_only_if_an_agent_that_had_read_it_replaced_it() {
    for_each_seed(async |seed| {
        let (store, history) = (FakeStore::with_memories(&[]), RefCell::default());
        let mut rng = Rng::with_seed(seed);
        inject_random_faults(&store, rng.fork(), RequestOrder::Reordered);
        let mut hosts = [(); 3].map(|()| Host::new());
        hosts[0].options.mount_lifetime = MountLifetime::Session;
        join_all(
            hosts.iter().enumerate().map(|(index, host)| simulate_agent(host, &store, &history, index, rng.fork())),
        )
        .await;

        store.clear_faults();
        sleep_secs(60).await;
        for host in &hosts {
            run_until_saved(host, &store, seed).await;
        }
        let stored_texts = store.read_memories();
        let stored_lines: BTreeSet<_> =
            stored_texts.values().flat_map(|text| text.lines()).map(str::to_owned).collect();
        let history = history.take();
        let lost_lines = &(&history.acknowledged - &history.superseded) - &stored_lines;
        assert!(lost_lines.is_empty(), "seed {seed} lost {lost_lines:?}");
        for host in &hosts {
            let _session = host.start_run(&store).await;
            assert_eq!(host.read_files(), store.read_memories(), "seed {seed}");
        }
    });
}

/// A sync that kept every version would pass the test above. This one shows that sessions that take turns create no
/// conflict copy, if each reads a memory before it replaces it.
#[test]
fn agents_that_have_read_the_latest_version_create_no_conflict_copy() {
    for_each_seed(async |seed| {
        let (store, mut rng) = (FakeStore::with_memories(&[]), Rng::with_seed(seed));
        let mut hosts = [(); 2].map(|()| Host::new());
        hosts[0].options.mount_lifetime = MountLifetime::Session;
        let mut sessions = [hosts[0].start_run(&store).await, hosts[1].start_run(&store).await];
        let mut expected_files = Files::new();
        for step in 0..20 {
            let (index, path) = (rng.usize(..2), rng.choice(["a.md", "d/b.md"]).unwrap());
            let host = &hosts[index];
            if rng.u8(..4) == 0 {
                assert_eq!(sessions[index].unmount_stores(Shutdown::Clean).await, []);
                sessions[index] = host.start_run(&store).await;
            }
            let session = &sessions[index];
            session.on_session_active();
            sleep_secs(16).await;

            // There are few lines, so that a text often repeats a line or returns to an earlier version.
            let mut choose_line = || format!("{}\n", rng.choice(["x", "y", "", "a line that is not short"]).unwrap());
            let (line, replacement) = (format!("appended at step {step}\n"), choose_line() + &choose_line());
            let expected_text = expected_files.entry(path.to_owned()).or_default();
            if rng.u8(..3) == 0 {
                call_bash(session, || host.append_to_file(path, &line)).await;
                expected_text.push_str(&line);
            } else {
                let read_file = || host.read_file(path).unwrap_or_default();
                let text = if rng.bool() {
                    host.call_read_tool(session, None, path).await
                } else {
                    call_bash_with_output(session, &format!("cat {path}"), read_file).await
                };
                assert_eq!(text, *expected_text, "seed {seed}, step {step}");
                if rng.bool() {
                    host.call_write_tool(session, path, &replacement).await.unwrap();
                } else {
                    call_bash(session, || host.write_file(path, &replacement)).await;
                }
                *expected_text = replacement;
            }
            assert_eq!(store.read_memories(), expected_files, "seed {seed}, step {step}");
        }
    });
}

/// This one shows that faults alone create no conflict copy,
/// revert no edit and restore no deleted file.
#[test]
fn single_session_ends_with_exactly_its_own_files_in_the_store() {
    for_each_seed(async |seed| {
        // No step removes this memory, so the guard against removing all files at once never applies.
        let (store, host) = (FakeStore::with_memories(&[("permanent", "text")]), Host::new());
        let mut rng = Rng::with_seed(seed);
        inject_random_faults(&store, rng.fork(), RequestOrder::Preserved);
        let mut session = start_run_with_retries(&host, &store).await;
        let mut expected_files = read_settled_files(&host);
        for step in 0..40 {
            // There are few texts, so that a file often returns to an earlier content.
            let (path, text) = (rng.choice(PATHS).unwrap(), rng.choice(["x", "y", "z", ""]).unwrap());
            call_bash(&session, || {
                assert_eq!(read_settled_files(&host), expected_files, "seed {seed}, step {step}");
                remove_overlapping_files(&host, path);
                if rng.u8(..4) > 0 {
                    host.write_file(path, text);
                }
                expected_files = host.read_files();
            })
            .await;
            sleep(choose_delay(&mut rng)).await;
            if rng.u8(..4) == 0 {
                session = restart_run(&host, &store, session, &mut rng).await;
            }
        }
        drop(session);
        store.clear_faults();
        run_until_saved(&host, &store, seed).await;
        assert_eq!(store.read_memories(), expected_files, "seed {seed}");
    });
}
