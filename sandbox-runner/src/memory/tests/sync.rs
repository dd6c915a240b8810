//! Edits in both directions, conflicts, outages, and the requests that a sync makes.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use std::{assert_matches, fs};

use inotify::{EventMask, Inotify, WatchMask};
use tokio::time::Instant;

use super::fake_store::FakeStore;
use super::fake_store::InjectedFault::{ErrorStatus, Hang, RateLimited, ResponseLost};
use super::fake_store::RequestKind::{Create, Get, List, ListFull, Update};
use super::fixture::{
    Host, call_bash, get_mount_error, sleep_secs, start_command, start_run_on_new_host, strip_conflict_suffixes,
    take_note, to_files,
};
use crate::memory::activity::Shutdown;
use crate::memory::error::MountError;
use crate::memory::options::MountLifetime;

#[tokio::test(start_paused = true)]
async fn changes_of_a_command_are_uploaded_without_a_listing() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a.md", "old")])).await;
    assert_eq!(call_bash(&session, || ()).await, "");
    assert_eq!(store.take_requests(), []);

    let note = call_bash(&session, || {
        host.write_file("a.md", "\u{feff}new\r\n");
        host.write_file("d/b.md", "");
    });
    assert_eq!(note.await, "");
    assert_eq!(store.take_requests(), [Update, Create]);
    assert_eq!(store.read_memories(), host.read_files());
    assert_eq!(store.read_memories()["a.md"], "\u{feff}new\r\n");

    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    assert_eq!(store.take_requests(), []);
    for directory in ["mnt", "state/memory"] {
        let entries = fs::read_dir(host.temp_dir.path().join(directory)).unwrap();
        assert_eq!(entries.count(), 0, "{directory}");
    }
}

#[tokio::test(start_paused = true)]
async fn periodic_sync_uploads_and_downloads_without_a_tool_call() {
    let (store, host, _session) =
        start_run_on_new_host(FakeStore::with_memories(&[("a", "old"), ("deleted", "x")])).await;
    let read_mode = |path| fs::metadata(host.resolve_path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!((read_mode(""), read_mode("a")), (0o700, 0o600));
    fs::set_permissions(host.resolve_path("a"), fs::Permissions::from_mode(0o755)).unwrap();
    store.put_memory("a", "new");
    store.remove_memory("deleted");
    host.write_file("mine", "from a background job");
    sleep_secs(15).await;
    let expected = to_files(&[("a", "new"), ("mine", "from a background job")]);
    assert_eq!((host.read_files(), store.read_memories()), (expected.clone(), expected));
    assert_eq!(read_mode("a"), 0o755);
}

#[tokio::test(start_paused = true)]
async fn inactive_session_suspends_listings_and_catches_up_before_its_next_call() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a", "old")])).await;
    sleep_secs(3600).await;
    assert_eq!(store.take_requests(), [List, List]);

    host.write_file("b", "still uploaded");
    store.put_memory("a", "new");
    sleep_secs(16).await;
    assert_eq!(store.take_requests(), [Create]);
    call_bash(&session, || assert_eq!(host.read_files()["a"], "new")).await;
    assert_eq!(store.take_requests(), [List, Get]);

    let _long_call_guard = start_command(&session).await;
    sleep_secs(152).await;
    assert_eq!(store.take_requests(), [List; 10]);
}

#[tokio::test(start_paused = true)]
async fn resumed_run_downloads_only_changed_memories() {
    let (store, mut host) = (FakeStore::with_numbered_memories(200), Host::new());
    host.options.mount_lifetime = MountLifetime::Session;
    host.complete_run(&store).await;
    assert_eq!(store.take_requests(), [ListFull; 10]);

    store.put_memory("7", "new");
    host.complete_run(&store).await;
    assert_eq!(store.take_requests(), [List, List, Get]);

    (0..100).for_each(|index| store.put_memory(&index.to_string(), "many"));
    host.complete_run(&store).await;
    assert_eq!(store.take_requests().len(), 12);
    assert_eq!(host.read_files(), store.read_memories());
}

#[tokio::test(start_paused = true)]
async fn conflict_keeps_both_versions_and_is_reported_once() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a.md", "old")])).await;
    store.put_memory("a.md", "theirs");
    let note = call_bash(&session, || host.write_file("a.md", "mine")).await;
    let expected = to_files(&[("a.md", "theirs"), ("a.conflict.md", "mine")]);
    assert_eq!(strip_conflict_suffixes(store.read_memories()), expected);
    assert_eq!(host.read_files(), store.read_memories());
    let copy_path = host.read_files().into_keys().next().unwrap();
    assert!(note.contains("conflict:") && note.contains(&copy_path), "{note}");
    assert_eq!(call_bash(&session, || ()).await, "");
}

#[tokio::test(start_paused = true)]
async fn file_and_directory_with_the_same_path_are_both_kept() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[])).await;
    store.put_memory("x", "their file");
    store.put_memory("y/inner", "their directory");
    call_bash(&session, || {
        host.write_file("x/inner", "my directory");
        host.write_file("y", "my file");
    })
    .await;
    let expected = to_files(&[
        ("x", "their file"),
        ("x.conflict/inner", "my directory"),
        ("y.conflict", "my file"),
        ("y/inner", "their directory"),
    ]);
    assert_eq!(strip_conflict_suffixes(store.read_memories()), expected);
}

#[tokio::test(start_paused = true)]
async fn edit_during_a_download_is_not_overwritten() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a", "old")])).await;
    store.put_memory("a", "theirs");
    let file_path = host.resolve_path("a");
    store.inject_faults(move |kind| {
        if kind == Get {
            fs::write(&file_path, "mine").unwrap();
        }
        None
    });
    sleep_secs(15).await;
    let expected = to_files(&[("a", "theirs"), ("a.conflict", "mine")]);
    assert_eq!(strip_conflict_suffixes(store.read_memories()), expected);
    let note = take_note(&session).await;
    assert!(note.contains("conflict:"), "{note}");
}

#[tokio::test(start_paused = true)]
async fn write_tool_saves_the_memory_before_it_changes_the_file() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a", "old"), ("d/b", "x")])).await;
    store.inject_faults(|_| Some(ErrorStatus(403)));
    assert!(host.call_write_tool(&session, "a", "new").await.is_err());
    store.inject_faults(|_| Some(ErrorStatus(503)));
    let error = host.call_write_tool(&session, "a", "new").await.unwrap_err().to_string();
    assert!(error.contains("did not confirm"), "{error}");
    assert_eq!(host.read_files()["a"], "old");

    store.start_outage(8);
    host.call_write_tool(&session, "a", "new").await.unwrap();
    let mut first_fault = Some(ResponseLost);
    store.inject_faults(move |_| first_fault.take());
    host.call_write_tool(&session, "c", "once").await.unwrap();
    store.remove_memory("d/b");
    host.call_write_tool(&session, "d/b", "again").await.unwrap();
    let expected = to_files(&[("a", "new"), ("c", "once"), ("d/b", "again")]);
    assert_eq!((host.read_files(), store.read_memories()), (expected.clone(), expected));
}

#[tokio::test(start_paused = true)]
async fn write_that_cannot_be_a_memory_changes_nothing() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a", "old"), ("d/b", "x")])).await;
    let original_files = host.read_files();
    let oversized_text = "x".repeat(102_401);
    for (path, text, expected_reason) in [
        ("a", oversized_text.as_str(), "at most 102400 bytes"),
        (".Anthropic-memory-store", "x", "reserved"),
        (&"d/".repeat(21), "x", "20 levels"),
        ("d", "x", "not a regular file"),
        ("", "x", "not a regular file"),
        ("a/b", "x", "Not a directory"),
        ("bell\u{7}", "x", "400"),
    ] {
        let error = host.call_write_tool(&session, path, text).await.unwrap_err().to_string();
        assert!(error.contains(expected_reason), "{path}: {error}");
    }
    assert_eq!((host.read_files(), store.read_memories()), (original_files.clone(), original_files));
    host.call_write_tool(&session, "a", &oversized_text[1..]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn conflicting_write_fails_and_is_kept_as_a_conflict_copy() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a", "old")])).await;
    store.put_memory("a", "theirs");
    let error = host.call_write_tool(&session, "a", "mine").await.unwrap_err().to_string();
    assert!(error.contains("a.conflict-"), "{error}");
    let expected = to_files(&[("a", "theirs"), ("a.conflict", "mine")]);
    assert_eq!(strip_conflict_suffixes(store.read_memories()), expected);
    host.call_read_tool(&session, None, "a").await;
    host.call_write_tool(&session, "a", "merged").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn files_that_cannot_be_saved_are_reported_once_and_kept() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("big", "small")])).await;
    let note = call_bash(&session, || {
        host.write_file("big", "x".repeat(102_401));
        host.write_file("a\nb", "rejected");
        (0..10).for_each(|index| host.write_file(&format!("latin{index}"), b"\xe9"));
    })
    .await;
    for expected in ["a\\nb: the API answered 400", "big: a memory holds", "and 2 more"] {
        assert!(note.contains(expected), "{note}");
    }
    assert_eq!(call_bash(&session, || ()).await.matches("UTF-8").count(), 2);
    assert_eq!(call_bash(&session, || ()).await, "");
    let note = call_bash(&session, || host.write_file("a\nb", "changed")).await;
    assert!(note.contains("400"), "{note}");

    store.put_memory("big", "theirs");
    sleep_secs(16).await;
    assert_eq!(session.unmount_stores(Shutdown::Clean).await.len(), 12);
    assert_eq!(store.take_requests(), [Create, Create, List]);
    assert_eq!(fs::read(host.resolve_path("big")).unwrap().len(), 102_401);
}

#[tokio::test(start_paused = true)]
async fn unresponsive_store_delays_a_command_by_five_seconds() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[])).await;
    store.inject_faults(|_| Some(Hang));
    let started_at = Instant::now();
    let note = call_bash(&session, || host.write_file("a", "new")).await;
    assert!(note.contains("not uploaded yet"), "{note}");
    assert_eq!(started_at.elapsed().as_secs(), 5);

    store.clear_faults();
    assert_eq!(session.unmount_stores(Shutdown::Unclean).await, []);
    assert_eq!(store.read_memories(), to_files(&[("a", "new")]));
}

#[tokio::test(start_paused = true)]
async fn mount_and_unmount_retry_during_an_outage() {
    let (store, host) = (FakeStore::with_memories(&[("a", "old")]), Host::new());
    store.start_outage(20);
    let session = host.start_run(&store).await;
    host.write_file("a", "last edit");
    store.start_outage(20);
    assert_eq!(session.unmount_stores(Shutdown::Unclean).await, []);
    assert_eq!(store.read_memories()["a"], "last edit");
}

#[tokio::test(start_paused = true)]
async fn edit_left_unsaved_by_an_outage_is_uploaded_by_the_next_run() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[("a", "old")])).await;
    host.write_file("a", "last edit");
    store.start_outage(60);
    let started_at = Instant::now();
    let unsaved_files = session.unmount_stores(Shutdown::Unclean).await;
    assert!(started_at.elapsed().as_secs() <= 30);
    assert_eq!(unsaved_files[0].path, host.resolve_path("a"));
    assert!(unsaved_files[0].reason.to_string().contains("503"), "{unsaved_files:?}");

    let _next_session = host.start_run(&store).await;
    assert_eq!(store.read_memories(), to_files(&[("a", "last edit")]));
}

#[tokio::test(start_paused = true)]
async fn failed_mount_leaves_no_directory() {
    for status in [403, 503] {
        let (store, host) = (FakeStore::with_numbered_memories(50), Host::new());
        // The first page succeeds, so some files are written.
        let mut initial_faults = [None].into_iter();
        store.inject_faults(move |_| initial_faults.next().unwrap_or(Some(ErrorStatus(status))));
        let session = host.attempt_mount(&store).await;
        assert_matches!(get_mount_error(&session).as_deref(), Some(MountError::Download { .. }));
        assert_eq!(session.unmount_stores(Shutdown::Unclean).await, []);
        assert!(!host.mount_path.exists());
    }
}

#[tokio::test(start_paused = true)]
async fn rate_limited_page_is_retried_without_restarting_the_listing() {
    let (store, host) = (FakeStore::with_numbered_memories(2000), Host::new());
    let mut request_count = 0;
    store.inject_faults(move |_| {
        request_count += 1;
        (request_count % 5 == 0).then_some(RateLimited(Duration::from_secs(2)))
    });
    let _session = host.start_run(&store).await;
    assert_eq!(host.read_files().len(), 2000);
    assert_eq!(store.take_requests(), [ListFull; 100 + 24]);

    // The first request of the periodic listing is the 125th, so the next interval repeats it.
    store.put_memory("999", "on the last page");
    sleep_secs(45).await;
    assert_eq!(host.read_file("999").unwrap(), "on the last page");
}

#[tokio::test(start_paused = true)]
async fn unchanged_second_run_opens_no_memory_file() {
    let (store, mut host) = (FakeStore::with_numbered_memories(50), Host::new());
    host.options.mount_lifetime = MountLifetime::Session;
    host.complete_run(&store).await;
    let mut inotify = Inotify::init().unwrap();
    inotify.watches().add(&host.mount_path, WatchMask::OPEN).unwrap();
    let mut take_opened_memories = || {
        let (mut buffer, mut names) = ([0; 1 << 16], Vec::new());
        while let Ok(events) = inotify.read_events(&mut buffer) {
            let file_events = events.filter(|event| !event.mask.contains(EventMask::ISDIR));
            names.extend(file_events.filter_map(|event| event.name?.to_str()?.parse::<usize>().ok()));
        }
        names.dedup();
        names
    };

    let session = host.start_run(&store).await;
    call_bash(&session, || ()).await;
    sleep_secs(16).await;
    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    assert_eq!(take_opened_memories(), Vec::<usize>::new());

    // The edit keeps the size and the modification time.
    let modified_at = fs::metadata(host.resolve_path("7")).unwrap().modified().unwrap();
    host.write_file("7", "edit");
    fs::File::open(host.resolve_path("7")).unwrap().set_modified(modified_at).unwrap();
    host.complete_run(&store).await;
    assert_eq!(take_opened_memories(), [7]);
    assert_eq!(store.read_memories()["7"], "edit");
}

#[tokio::test(start_paused = true)]
async fn upload_that_keeps_failing_is_reported_once_whatever_the_error_message() {
    let (store, host, session) = start_run_on_new_host(FakeStore::with_memories(&[])).await;
    let mut statuses = 500..;
    store.inject_faults(move |_| statuses.next().map(ErrorStatus));
    assert!(call_bash(&session, || host.write_file("a", "new")).await.contains("500"));
    sleep_secs(16).await;
    assert_eq!(call_bash(&session, || ()).await, "");
}
