//! A memory is deleted only if its file was deleted on purpose, and such a delete is not lost.

use std::fs;
use std::time::Duration;

use runner_protocol::SyncDeletions;
use tool_protocol::CallStatus;

use super::fake_store::{FakeStore, InjectedFault, RequestKind};
use super::fixture::{Host, call_bash, sleep_secs, start_command, start_run_on_new_host, take_note, to_files};
use crate::memory::activity::Shutdown;

#[tokio::test(start_paused = true)]
async fn delete_is_delayed_in_case_the_file_is_recreated() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(3)).await;
    call_bash(&session, || ["0", "1"].iter().for_each(|path| host.remove_file(path))).await;
    sleep_secs(28).await;
    assert_eq!(store.read_memories().len(), 3);
    host.write_file("1", "text");
    sleep_secs(20).await;
    assert_eq!(store.read_memories(), to_files(&[("1", "text"), ("2", "text")]));
}

#[tokio::test(start_paused = true)]
async fn edit_by_another_session_wins_over_a_delete() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(2)).await;
    call_bash(&session, || host.remove_file("0")).await;
    store.put_memory("0", "theirs");
    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    assert_eq!(store.read_memories()["0"], "theirs");
}

#[tokio::test(start_paused = true)]
async fn deletes_beyond_the_limit_or_at_an_unclean_shutdown_are_sent_by_the_next_run() {
    for (shutdown, expected_memory_count) in [(Shutdown::Clean, 30), (Shutdown::Unclean, 40)] {
        let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(40)).await;
        call_bash(&session, || (0..15).for_each(|index| host.remove_file(&index.to_string()))).await;
        assert_eq!(session.unmount_stores(shutdown).await.len(), expected_memory_count - 25);
        assert_eq!(store.read_memories().len(), expected_memory_count);

        let _next_session = host.start_run(&store).await;
        assert_eq!(host.read_files().len(), 25);
        sleep_secs(60).await;
        assert_eq!(store.read_memories().len(), 25);
    }
}

#[tokio::test(start_paused = true)]
async fn files_removed_by_an_interrupted_command_are_restored() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(3)).await;
    call_bash(&session, || host.remove_file("0")).await;
    let call = start_command(&session).await;
    host.remove_file("1");
    sleep_secs(120).await;
    session.after_call(call, CallStatus::TimedOut).await;
    sleep_secs(1).await;
    let note = take_note(&session).await;
    assert!(note.contains(r#"restored ["1"]"#) && note.contains("remove its file again"), "{note}");
    assert_eq!(host.read_files(), to_files(&[("1", "text"), ("2", "text")]));

    host.remove_file("2");
    drop(session);
    assert_eq!(host.complete_run(&store).await, []);
    assert_eq!(store.read_memories(), to_files(&[("1", "text"), ("2", "text")]));
}

#[tokio::test(start_paused = true)]
async fn removing_all_files_is_undone_unless_it_takes_two_commands() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(3)).await;
    let remove_files = |paths: &[&str]| paths.iter().for_each(|path| host.remove_file(path));
    let note = call_bash(&session, || remove_files(&["0", "1", "2"])).await;
    assert!(note.contains(r#"restored ["0", "1", "2"]"#) && note.contains("To empty the store"), "{note}");
    assert_eq!(host.read_files().len(), 3);

    call_bash(&session, || remove_files(&["0", "1"])).await;
    call_bash(&session, || remove_files(&["2"])).await;
    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    assert_eq!(store.read_memories().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn log_only_and_disabled_modes_delete_no_memory() {
    for sync_deletions in [SyncDeletions::LogOnly, SyncDeletions::Disabled] {
        let (store, mut host) = (FakeStore::with_numbered_memories(2), Host::new());
        host.options.sync_deletions = sync_deletions;
        let session = host.start_run(&store).await;
        call_bash(&session, || host.remove_file("0")).await;
        sleep_secs(100).await;
        assert_eq!(host.read_files().len(), 1);
        assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
        assert_eq!(store.read_memories().len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn renamed_memory_is_not_deleted_before_its_new_path_is_saved() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(2)).await;
    store.inject_faults(|kind| (kind == RequestKind::Create).then_some(InjectedFault::ErrorStatus(500)));
    call_bash(&session, || fs::rename(host.resolve_path("0"), host.resolve_path("new")).unwrap()).await;
    sleep_secs(100).await;
    assert_eq!(session.unmount_stores(Shutdown::Clean).await.len(), 2);
    assert!(store.read_memories().contains_key("0"));
}

#[tokio::test(start_paused = true)]
async fn slow_sync_of_an_earlier_command_does_not_delete_what_an_interrupted_one_moved() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(3)).await;
    let latency = InjectedFault::Latency(Duration::from_secs(12));
    store.inject_faults(move |kind| (kind == RequestKind::Create).then_some(latency));
    call_bash(&session, || host.write_file("slow", "text")).await;
    // This command's sync waits for the upload, and so scans while the next command is running.
    call_bash(&session, || ()).await;
    let call = start_command(&session).await;
    host.remove_file("0");
    sleep_secs(10).await;
    session.after_call(call, CallStatus::TimedOut).await;
    sleep_secs(60).await;
    assert_eq!(host.read_file("0").as_deref(), Some("text"));
    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    assert_eq!(store.read_memories().len(), 4);
}

#[tokio::test(start_paused = true)]
async fn memory_is_kept_while_its_text_may_be_only_in_a_file_that_cannot_be_saved() {
    let oversized_suffix = "x".repeat(102_400);
    // The store rejects the first name. The other files cannot be memories.
    for (new_path, suffix) in [("bell\u{7}", ""), ("large", oversized_suffix.as_str()), (".Anthropic-Memory-Store", "")]
    {
        let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(2)).await;
        let note = call_bash(&session, || {
            fs::rename(host.resolve_path("0"), host.resolve_path(new_path)).unwrap();
            host.append_to_file(new_path, suffix);
        })
        .await;
        assert!(note.contains("kept in the store until"), "{note}");
        sleep_secs(100).await;
        assert_eq!(session.unmount_stores(Shutdown::Clean).await.len(), 2);
        assert_eq!(host.complete_run(&store).await.len(), 2);
        assert!(store.read_memories().contains_key("0"), "{new_path}");

        let session = host.start_run(&store).await;
        call_bash(&session, || {
            host.remove_file(new_path);
            host.write_file("valid", "text");
        })
        .await;
        assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
        assert_eq!(store.read_memories(), to_files(&[("1", "text"), ("valid", "text")]));
    }
}

#[tokio::test(start_paused = true)]
async fn file_that_was_already_unsaved_does_not_block_a_delete() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(2)).await;
    call_bash(&session, || host.write_file("binary", b"\xff")).await;
    assert_eq!(call_bash(&session, || host.remove_file("0")).await, "");
    sleep_secs(60).await;
    assert_eq!(store.read_memories(), to_files(&[("1", "text")]));
}

#[tokio::test(start_paused = true)]
async fn listing_that_lacks_all_or_many_memories_is_confirmed_before_files_are_removed() {
    for (memory_count, first_omitted_path) in [(1, ""), (3, ""), (60, "2")] {
        let (store, host, session) = start_run_on_new_host(FakeStore::with_numbered_memories(memory_count)).await;
        store.truncate_listings(first_omitted_path);
        sleep_secs(16).await;
        assert!(store.take_requests().contains(&RequestKind::Get));
        assert_eq!(host.read_files().len(), memory_count);
        assert_eq!(call_bash(&session, || host.write_file("0", "edited")).await, "");
        assert_eq!(store.read_memories()["0"], "edited");

        store.clear_faults();
        (0..memory_count).for_each(|index| store.remove_memory(&index.to_string()));
        sleep_secs(16).await;
        assert_eq!(host.read_files().len(), 0);
    }
}
