//! Writes after the periodic sync has downloaded another session's change.

use std::fs;

use serde_json::json;

use super::fake_store::FakeStore;
use super::fake_store::InjectedFault::ResponseLost;
use super::fixture::{
    Host, TestSession, call_bash, call_bash_with_output, sleep_secs, start_command, start_run_on_new_host,
    strip_conflict_suffixes, take_note, to_files,
};
use crate::memory::activity::Shutdown;
use crate::memory::options::MountLifetime;

const PATH: &str = "plan.md";
const ORIGINAL: &str = "first\n";
const THEIRS: &str = "first\ntheirs\n";
/// Based on [`ORIGINAL`].
const MINE: &str = "first\nmine\n";

/// Starts a run whose agent has read [`ORIGINAL`], and whose file has [`THEIRS`].
async fn start_run_with_unseen_change() -> (FakeStore, Host, TestSession) {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[(PATH, ORIGINAL)])).await;
    assert_eq!(host.call_read_tool(&session, None, PATH).await, ORIGINAL);
    store.put_memory(PATH, THEIRS);
    sleep_secs(16).await;
    assert_eq!(host.read_file(PATH).unwrap(), THEIRS);
    (store, host, session)
}

#[track_caller]
fn assert_both_texts_are_kept(store: &FakeStore, host: &Host) {
    assert_eq!(strip_conflict_suffixes(store.read_memories()), to_files(&[(PATH, THEIRS), ("plan.conflict.md", MINE)]));
    assert_eq!(host.read_files(), store.read_memories());
}

#[tokio::test(start_paused = true)]
async fn stale_write_call_fails_and_succeeds_after_a_read() {
    let (store, host, session) = start_run_with_unseen_change().await;
    let error = host.call_write_tool(&session, PATH, MINE).await.unwrap_err().to_string();
    assert!(error.contains("plan.conflict-"), "{error}");
    assert_both_texts_are_kept(&store, &host);

    host.call_read_tool(&session, None, PATH).await;
    host.call_write_tool(&session, PATH, "merged").await.unwrap();
    assert_eq!((store.read_memories().len(), store.read_memories()[PATH].as_str()), (2, "merged"));
}

#[tokio::test(start_paused = true)]
async fn stale_command_keeps_both_texts() {
    let (store, host, session) = start_run_with_unseen_change().await;
    let note = call_bash(&session, || host.write_file(PATH, MINE)).await;
    assert!(note.contains("plan.conflict-"), "{note}");
    assert_both_texts_are_kept(&store, &host);
}

#[tokio::test(start_paused = true)]
async fn only_an_output_with_the_change_counts_as_reading_it() {
    for (command_line, output, is_seen) in [
        ("cat plan.md", THEIRS, true),
        ("cat -n *", "     1\tfirst\n     2\ttheirs", true),
        ("grep -r theirs .", "./plan.md:theirs", true),
        ("wc -l plan.md", "2 plan.md", false),
        ("head -1 plan.md", "first", false),
        ("echo theirs", "theirs", false),
    ] {
        let (store, host, session) = start_run_with_unseen_change().await;
        call_bash_with_output(&session, command_line, || output.to_owned()).await;
        call_bash(&session, || host.write_file(PATH, MINE)).await;
        assert_eq!(store.read_memories().len(), if is_seen { 1 } else { 2 }, "{command_line}");
    }
}

#[tokio::test(start_paused = true)]
async fn command_that_prints_and_then_overwrites_the_file_is_stale() {
    let (store, host, session) = start_run_with_unseen_change().await;
    call_bash_with_output(&session, "cat plan.md; echo ... >plan.md", || {
        host.write_file(PATH, MINE);
        THEIRS.to_owned()
    })
    .await;
    assert_both_texts_are_kept(&store, &host);
}

#[tokio::test(start_paused = true)]
async fn append_and_edit_keep_the_change_without_a_copy_and_leave_it_unseen() {
    let (store, host, session) = start_run_with_unseen_change().await;
    assert_eq!(call_bash(&session, || host.append_to_file(PATH, "appended\n")).await, "");
    host.call_edit_tool(&session, PATH, "first", "edited").await.unwrap();
    assert!(take_note(&session).await.contains("the file has both changes"));
    assert_eq!(store.read_memories(), to_files(&[(PATH, "edited\ntheirs\nappended\n")]));

    assert!(host.call_write_tool(&session, PATH, "edited\nappended\n").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn edit_of_a_file_that_a_background_job_overwrote_is_stale() {
    let (store, host, session) = start_run_with_unseen_change().await;
    host.write_file(PATH, MINE);
    assert!(host.call_edit_tool(&session, PATH, "mine", "edited").await.is_err());
    assert_eq!(store.read_memories()[PATH], THEIRS);
}

#[tokio::test(start_paused = true)]
async fn deleting_or_emptying_an_unseen_change_is_undone_until_it_is_read() {
    for command in [|host: &Host| host.remove_file(PATH), |host: &Host| host.write_file(PATH, "")] {
        let (store, host, session) = start_run_with_unseen_change().await;
        let note = call_bash(&session, || command(&host)).await;
        assert!(note.contains("read it first"), "{note}");
        assert_eq!(host.call_read_tool(&session, None, PATH).await, THEIRS);

        assert_eq!(call_bash(&session, || command(&host)).await, "");
        assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
        assert!(store.read_memories().values().all(String::is_empty));
    }
}

#[tokio::test(start_paused = true)]
async fn file_that_a_running_command_has_truncated_is_not_replaced() {
    let (store, host, session) = start_run_with_unseen_change().await;
    let _call = start_command(&session).await;
    let mut output_file = fs::File::create(host.resolve_path(PATH)).unwrap();
    sleep_secs(16).await;
    std::io::Write::write_all(&mut output_file, MINE.as_bytes()).unwrap();
    sleep_secs(16).await;
    assert_both_texts_are_kept(&store, &host);
}

#[tokio::test(start_paused = true)]
async fn unseen_change_follows_a_rename() {
    let (store, host, session) = start_run_with_unseen_change().await;
    let rename = || fs::rename(host.resolve_path(PATH), host.resolve_path("new.md")).unwrap();
    assert_eq!(call_bash(&session, rename).await, "");
    sleep_secs(60).await;
    assert_eq!(store.read_memories(), to_files(&[("new.md", THEIRS)]));
    assert!(host.call_write_tool(&session, "new.md", MINE).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn memory_that_another_session_created_is_not_overwritten_unread() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[])).await;
    store.put_memory(PATH, THEIRS);
    sleep_secs(16).await;
    call_bash(&session, || host.write_file(PATH, MINE)).await;
    assert_both_texts_are_kept(&store, &host);
}

#[tokio::test(start_paused = true)]
async fn each_thread_must_have_read_the_change() {
    let (store, host, session) = start_run_with_unseen_change().await;
    let subagent = Some("sthr_1".to_owned());
    host.call_read_tool(&session, subagent.clone(), PATH).await;
    assert!(host.call_write_tool(&session, PATH, MINE).await.is_err());
    assert_both_texts_are_kept(&store, &host);
    host.call_file_tool(&session, subagent, "write", json!({"file_path": PATH, "content": "merged"})).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn change_between_two_runs_is_unseen_only_for_the_same_session() {
    for mount_lifetime in [MountLifetime::Run, MountLifetime::Session] {
        let (store, mut host) = (FakeStore::with_memories(&[(PATH, ORIGINAL)]), Host::new());
        host.options.mount_lifetime = mount_lifetime;
        host.complete_run(&store).await;
        store.put_memory(PATH, THEIRS);
        // The run that downloads the change is killed.
        drop(host.start_run(&store).await);
        let session = host.start_run(&store).await;
        call_bash(&session, || host.write_file(PATH, MINE)).await;
        assert_both_texts_are_kept(&store, &host);
        session.unmount_stores(Shutdown::Clean).await;

        host.options.session_id = "sesn_2".into();
        host.call_write_tool(&host.start_run(&store).await, PATH, "unread").await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn reverted_change_and_own_unconfirmed_write_cause_no_conflict() {
    let (store, host, session) = start_run_with_unseen_change().await;
    store.put_memory(PATH, ORIGINAL);
    sleep_secs(16).await;
    store.inject_faults(|_| Some(ResponseLost));
    assert!(host.call_write_tool(&session, PATH, MINE).await.is_err());
    store.clear_faults();
    take_note(&session).await;
    sleep_secs(16).await;
    assert_eq!(host.read_file(PATH).unwrap(), MINE);
    host.call_write_tool(&session, PATH, "again").await.unwrap();
    assert_eq!(store.read_memories(), to_files(&[(PATH, "again")]));
}

#[tokio::test(start_paused = true)]
async fn write_over_an_oversized_file_succeeds_and_keeps_the_other_text() {
    for is_downloaded_first in [false, true] {
        let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[(PATH, ORIGINAL)])).await;
        store.put_memory(PATH, THEIRS);
        if is_downloaded_first {
            sleep_secs(16).await;
        }
        call_bash(&session, || host.append_to_file(PATH, &"x".repeat(102_400))).await;
        sleep_secs(16).await;

        host.call_write_tool(&session, PATH, "short").await.unwrap();
        let note = take_note(&session).await;
        assert!(note.contains("Theirs is kept as") && !note.contains("not saved"), "{note}");
        host.call_write_tool(&session, PATH, "shorter").await.unwrap();
        let expected = to_files(&[(PATH, "shorter"), ("plan.conflict.md", THEIRS)]);
        assert_eq!(strip_conflict_suffixes(store.read_memories()), expected);
        assert_eq!(host.read_files(), store.read_memories());
    }
}
