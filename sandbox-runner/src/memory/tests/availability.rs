//! A store that cannot be mounted affects only itself, accepts no write that would be lost, and is retried.

use std::{assert_matches, fs};

use agents_api::MemoryStore;
use tokio::time::Instant;

use super::fake_store::FakeStore;
use super::fake_store::InjectedFault::{ErrorStatus, Hang};
use super::fixture::{Host, call_bash, get_mount_error, sleep_secs, take_note, to_files};
use crate::memory::activity::Shutdown;
use crate::memory::error::{MountError, WriteError};
use crate::memory::session::SessionMemory;
use crate::memory::unsaved::UnsavedReason;

#[tokio::test(start_paused = true)]
async fn store_that_cannot_be_downloaded_is_reported_once_and_retried() {
    for (fault, max_delay_seconds) in [(ErrorStatus(403), 0), (ErrorStatus(503), 60), (Hang, 60)] {
        let (store, host) = (FakeStore::with_memories(&[("a", "stored")]), Host::new());
        store.inject_faults(move |_| Some(fault));
        let started_at = Instant::now();
        let session = host.attempt_mount(&store).await;
        assert!(started_at.elapsed().as_secs() <= max_delay_seconds);
        assert!(take_note(&session).await.contains("cannot be mounted"));
        assert_matches!(host.call_write_tool(&session, "b", "x").await, Err(WriteError::StoreUnavailable(_)));
        assert!(!host.mount_path.exists(), "a command could write into the store");

        store.inject_faults(|_| Some(ErrorStatus(500)));
        sleep_secs(100).await;
        assert_eq!(call_bash(&session, || ()).await, "");
        store.clear_faults();
        sleep_secs(16).await;
        assert!(take_note(&session).await.contains("now mounted"));
        assert_matches!(get_mount_error(&session), None);
        host.call_write_tool(&session, "b", "x").await.unwrap();
        assert_eq!(host.read_files(), to_files(&[("a", "stored"), ("b", "x")]));
    }
}

#[tokio::test(start_paused = true)]
async fn files_written_into_an_unmounted_store_are_reported_kept_and_uploaded_later() {
    let (store, host) = (FakeStore::with_memories(&[("a", "stored")]), Host::new());
    store.inject_faults(|_| Some(ErrorStatus(403)));
    let session = host.attempt_mount(&store).await;
    let note = call_bash(&session, || host.write_file("b", "written")).await;
    assert!(note.contains(&format!("/b: {}", UnsavedReason::StoreNotMounted)), "{note}");
    assert_eq!(session.unmount_stores(Shutdown::Clean).await.len(), 1);

    store.clear_faults();
    assert_eq!(host.complete_run(&store).await, []);
    assert_eq!(store.read_memories(), to_files(&[("a", "stored"), ("b", "written")]));
}

#[tokio::test(start_paused = true)]
async fn command_that_removes_the_cause_mounts_the_store_and_keeps_its_writes() {
    let (store, host) = (FakeStore::with_memories(&[("a", "stored")]), Host::new());
    // The state directory cannot be created.
    fs::write(&host.options.state_dir, "").unwrap();
    let session = host.attempt_mount(&store).await;
    assert_matches!(get_mount_error(&session).as_deref(), Some(MountError::Baseline { .. }));
    let note = call_bash(&session, || {
        fs::remove_file(&host.options.state_dir).unwrap();
        host.write_file("b", "written");
    });
    assert!(note.await.contains("now mounted"));
    assert_eq!(store.read_memories(), to_files(&[("a", "stored"), ("b", "written")]));
}

#[tokio::test(start_paused = true)]
async fn directory_with_too_many_entries_is_mounted_once_they_are_removed() {
    let (store, host) = (FakeStore::with_memories(&[("a", "old")]), Host::new());
    drop(host.start_run(&store).await);
    host.write_file("a", "edited");
    // Hard links are the cheapest entries to create.
    for index in 0..100_001 {
        let (target, link) = (format!("many/{}", index - index % 1000), format!("many/{index}"));
        if target == link {
            host.write_file(&link, "");
        } else {
            fs::hard_link(host.resolve_path(&target), host.resolve_path(&link)).unwrap();
        }
    }
    let session = host.attempt_mount(&store).await;
    assert!(take_note(&session).await.contains("more than 100000 files"));
    let note = call_bash(&session, || fs::remove_dir_all(host.resolve_path("many")).unwrap()).await;
    assert!(note.contains("now mounted"), "{note}");
    assert_eq!(store.read_memories(), to_files(&[("a", "edited")]));
}

#[tokio::test(start_paused = true)]
async fn invalid_and_failing_stores_do_not_affect_the_others() {
    let (store, failing_store, host) = (FakeStore::with_memories(&[]), FakeStore::with_memories(&[]), Host::new());
    failing_store.inject_faults(|_| Some(ErrorStatus(404)));
    let build_resource = |path: &str| {
        let mount_path = Some(host.temp_dir.path().join(path).to_str().unwrap().to_owned());
        MemoryStore { memory_store_id: path.to_owned(), mount_path, ..host.resource.clone() }
    };
    let resources = ["failing", "outer", "outer/inner", "../invalid"].map(build_resource);
    let failing_stores = resources.iter().map(|resource| (resource, failing_store.clone()));
    let session = SessionMemory::from_stores(failing_stores.chain([(&host.resource, store.clone())]), &host.options);
    session.mount_stores().await;

    let note = call_bash(&session, || host.write_file("a", "saved")).await;
    assert_eq!(note.matches("cannot be mounted").count(), 4, "{note}");
    assert_eq!(store.read_memories(), to_files(&[("a", "saved")]));
    let unavailable_stores = session.list_unavailable_stores();
    let causes: Vec<_> = unavailable_stores.iter().map(|store| &*store.cause).collect();
    assert_matches!(
        causes[..],
        [
            MountError::InvalidMountPath { .. },
            MountError::Download { .. },
            MountError::OverlappingMountPaths { .. },
            MountError::OverlappingMountPaths { .. }
        ]
    );
}
