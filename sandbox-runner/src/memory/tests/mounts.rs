//! Who owns the directory at a mount path, and what the agent may have done to it.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::{assert_matches, fs};

use agents_api::Access;
use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::json;

use super::fake_store::FakeStore;
use super::fixture::{
    Host, call_bash, get_mount_error, read_files_in, sleep_secs, strip_conflict_suffixes, take_note, to_files,
};
use crate::memory::activity::Shutdown;
use crate::memory::error::MountError;
use crate::memory::marker;
use crate::memory::mount_config::MountConfig;
use crate::memory::options::MountLifetime;

#[tokio::test(start_paused = true)]
async fn next_run_uploads_the_edits_of_a_killed_run() {
    let (store, host) = (FakeStore::with_memories(&[("a", "old")]), Host::new());
    drop(host.start_run(&store).await);
    host.write_file("a", "edited");
    host.write_file(".sandbox-runner-tmp-1", "partial download");
    host.write_file(marker::FILE_NAME, "damaged");
    let _next_session = host.start_run(&store).await;
    assert_eq!(store.read_memories(), to_files(&[("a", "edited")]));
    assert_eq!(host.read_files(), store.read_memories());
}

#[tokio::test(start_paused = true)]
async fn leftover_file_without_a_valid_baseline_becomes_a_conflict_copy() {
    let truncate = |_: String| String::new();
    let change_boot_id = |baseline: String| baseline.replace(r#""boot":""#, r#""boot":"other"#);
    for invalidate_baseline in [truncate, change_boot_id] {
        let (store, host) = (FakeStore::with_memories(&[("a", "stored")]), Host::new());
        drop(host.start_run(&store).await);
        let baseline_path = MountConfig::new(&host.resource, &host.options).unwrap().baseline_path;
        fs::write(&baseline_path, invalidate_baseline(fs::read_to_string(&baseline_path).unwrap())).unwrap();
        host.write_file("a", "left over");
        let _next_session = host.start_run(&store).await;
        let expected = to_files(&[("a", "stored"), ("a.conflict", "left over")]);
        assert_eq!(strip_conflict_suffixes(store.read_memories()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn user_directory_is_neither_uploaded_nor_removed() {
    let (store, host) = (FakeStore::with_memories(&[("a", "stored")]), Host::new());
    host.write_file("a", "private");
    let session = host.attempt_mount(&store).await;
    assert_matches!(get_mount_error(&session).as_deref(), Some(MountError::Occupied { .. }));
    session.unmount_stores(Shutdown::Unclean).await;
    assert_eq!(read_files_in(&host.temp_dir.path().join("mnt")), to_files(&[("notes/a", "private")]));
    assert_eq!(store.take_requests(), []);

    host.remove_file("a");
    host.complete_run(&store).await;
    assert_eq!(fs::read_dir(&host.mount_path).unwrap().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn agent_cannot_block_its_own_next_run() {
    let (store, mut host) = (FakeStore::with_memories(&[("a", "stored")]), Host::new());
    host.options.mount_lifetime = MountLifetime::Session;
    let outside = host.temp_dir.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::create_dir_all(host.mount_path.with_file_name(".notes.lock/x")).unwrap();
    symlink(&outside, &host.mount_path).unwrap();
    let session = host.start_run(&store).await;
    assert!(call_bash(&session, || ()).await.contains("notes.displaced"));
    assert_eq!(host.read_files(), store.read_memories());
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn leftover_copy_of_another_store_is_stashed_for_its_next_session() {
    let (first_store, second_store) =
        (FakeStore::with_memories(&[("a", "old")]), FakeStore::with_memories(&[("b", "other")]));
    let mut host = Host::new();
    drop(host.start_run(&first_store).await);
    host.write_file("a", "edited");

    host.resource.memory_store_id = "memstore_2".into();
    let session = host.start_run(&second_store).await;
    assert_eq!(host.read_files(), to_files(&[("b", "other")]));
    session.unmount_stores(Shutdown::Clean).await;

    host.resource.memory_store_id = "memstore_1".into();
    host.complete_run(&first_store).await;
    assert_eq!(first_store.read_memories(), to_files(&[("a", "edited")]));
    assert_eq!(second_store.read_memories(), to_files(&[("b", "other")]));
}

#[tokio::test(start_paused = true)]
async fn sessions_with_the_same_mount_path_exclude_each_other() {
    let (store, host) = (FakeStore::with_memories(&[("a", "old")]), Host::new());
    let first_session = host.start_run(&store).await;
    let timed_out_session = host.attempt_mount(&store).await;
    assert_matches!(get_mount_error(&timed_out_session).as_deref(), Some(MountError::LockTimeout { .. }));
    timed_out_session.unmount_stores(Shutdown::Unclean).await;

    let end_first_run = async {
        sleep_secs(100).await;
        host.write_file("a", "by the first");
        first_session.unmount_stores(Shutdown::Clean).await;
    };
    let (_second_session, ()) = tokio::join!(host.start_run(&store), end_first_run);
    assert_eq!(host.read_files(), to_files(&[("a", "by the first")]));
}

#[tokio::test(start_paused = true)]
async fn damaged_marker_or_removed_directory_is_restored() {
    let (store, host) = (FakeStore::with_numbered_memories(3), Host::new());
    let session = host.start_run(&store).await;
    let read_marker = || fs::read_to_string(host.resolve_path(marker::FILE_NAME)).unwrap();
    assert_eq!(read_marker(), "version 1\nmemstore_1");
    let note = call_bash(&session, || {
        host.write_file(marker::FILE_NAME, "damaged");
        host.remove_file("0");
        host.write_file("1", "edited");
    });
    assert!(note.await.contains("restored"));
    assert_eq!(read_marker(), "version 1\nmemstore_1");

    call_bash(&session, || fs::remove_dir_all(host.temp_dir.path().join("mnt")).unwrap()).await;
    let expected = to_files(&[("0", "text"), ("1", "edited"), ("2", "text")]);
    assert_eq!(host.read_files(), expected);
    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    assert_eq!(store.read_memories(), expected);
}

#[tokio::test(start_paused = true)]
async fn directory_replaced_by_another_is_not_synced_or_removed() {
    for other_marker in [None, Some("version 1\nmemstore_2")] {
        let (store, host) = (FakeStore::with_memories(&[("a", "stored")]), Host::new());
        let session = host.start_run(&store).await;
        let note = call_bash(&session, || {
            fs::remove_dir_all(&host.mount_path).unwrap();
            host.write_file("b", "not this store's");
            other_marker.inspect(|text| host.write_file(marker::FILE_NAME, text));
        });
        assert!(note.await.contains("nothing in it is synced"));
        assert!(host.call_write_tool(&session, "c", "x").await.is_err());
        assert_eq!(session.unmount_stores(Shutdown::Clean).await.len(), 1);
        assert_eq!(host.read_files(), to_files(&[("b", "not this store's")]));
        assert_eq!(store.read_memories(), to_files(&[("a", "stored")]));
    }
}

#[tokio::test(start_paused = true)]
async fn links_and_fifos_are_not_followed_and_delete_no_memory() {
    let paths = ["symlink", "hard_link", "fifo", "dir/secret"];
    let (store, host) = (FakeStore::with_memories(&paths.map(|path| (path, "old"))), Host::new());
    let session = host.start_run(&store).await;
    let outside = host.temp_dir.path().join("outside");
    let secret = outside.join("secret");
    fs::create_dir(&outside).unwrap();
    fs::write(&secret, "secret").unwrap();
    let note = call_bash(&session, || {
        paths.iter().for_each(|path| host.remove_file(path));
        fs::remove_dir(host.resolve_path("dir")).unwrap();
        symlink(&outside, host.resolve_path("dir")).unwrap();
        symlink(&secret, host.resolve_path("symlink")).unwrap();
        fs::hard_link(&secret, host.resolve_path("hard_link")).unwrap();
        mkfifoat(CWD, host.resolve_path("fifo"), Mode::RUSR | Mode::WUSR).unwrap();
    });
    assert_eq!(note.await.lines().count(), 5);
    sleep_secs(60).await;
    for path in paths {
        let error = host.call_edit_tool(&session, path, "secret", "edited").await.unwrap_err().to_string();
        assert!(error.starts_with("not saved"), "{path}: {error}");
        store.put_memory(path, "new");
    }
    call_bash(&session, || ()).await;
    host.remove_file("hard_link");
    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    assert_eq!(read_files_in(&outside), to_files(&[("secret", "secret")]));
    assert_eq!(store.read_memories(), to_files(&paths.map(|path| (path, "new"))));
}

#[tokio::test(start_paused = true)]
async fn edit_of_a_read_only_or_partly_read_file_changes_nothing() {
    let (store, host) = (FakeStore::with_memories(&[("protected", "old")]), Host::new());
    let session = host.start_run(&store).await;
    let padding = "-".repeat(1000);
    let large_text = format!("{}end", padding.repeat(2000));
    call_bash(&session, || {
        fs::set_permissions(host.resolve_path("protected"), fs::Permissions::from_mode(0o444)).unwrap();
        host.write_file("large", &large_text);
    })
    .await;
    for (path, old_string, expected) in [("protected", "old", "chmod"), ("large", &padding, "split the file")] {
        let input = json!({"file_path": path, "old_string": old_string, "new_string": "", "replace_all": true});
        let error = host.call_file_tool(&session, None, "edit", input).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{path}: {error}");
    }
    assert!(host.read_files() == to_files(&[("large", &large_text), ("protected", "old")]));
    assert_eq!(store.read_memories(), to_files(&[("protected", "old")]));
}

#[tokio::test(start_paused = true)]
async fn memories_that_cannot_be_files_are_left_in_the_store() {
    let long_name = "x".repeat(300);
    let paths = ["../escape", ".ANTHROPIC-MEMORY-STORE", marker::FILE_NAME, &long_name, "valid"];
    let (store, host) = (FakeStore::with_memories(&paths.map(|path| (path, "x"))), Host::new());
    let session = host.start_run(&store).await;
    assert_eq!(host.read_files(), to_files(&[("valid", "x")]));
    let note = take_note(&session).await;
    assert!(paths[..4].iter().all(|path| note.contains(path)) && note.contains("255 bytes"), "{note}");
    store.put_memory(&format!("later/{long_name}"), "x");
    sleep_secs(16).await;
    assert_eq!(take_note(&session).await.matches(&long_name).count(), 1);
    assert_eq!(session.unmount_stores(Shutdown::Clean).await, []);
    fs::remove_dir_all(host.options.state_dir.join("seen")).unwrap();
    assert_eq!(read_files_in(host.temp_dir.path()), to_files(&[]));
    assert_eq!(store.read_memories().len(), paths.len() + 1);
}

#[tokio::test(start_paused = true)]
async fn edits_to_a_read_only_copy_are_never_uploaded() {
    let (store, mut host) = (FakeStore::with_numbered_memories(3), Host::new());
    host.resource.access = Access::ReadOnly;
    let session = host.start_run(&store).await;
    let error = host.call_write_tool(&session, "0", "x").await.unwrap_err().to_string();
    assert!(error.contains("read-only"), "{error}");
    let note = call_bash(&session, || {
        ["0", "1"].iter().for_each(|path| host.write_file(path, "local"));
        host.remove_file("2");
    });
    assert!(note.await.contains("read-only"));
    store.put_memory("1", "remote");
    sleep_secs(60).await;
    assert_eq!(host.read_files(), to_files(&[("0", "local"), ("1", "remote")]));
    drop(session);
    // The agent can remove the mark, but not the baseline.
    fs::write(host.mount_path.with_file_name(".notes.lock"), "").unwrap();

    host.resource.access = Access::ReadWrite;
    host.complete_run(&store).await;
    assert_eq!(store.read_memories(), to_files(&[("0", "text"), ("1", "remote"), ("2", "text")]));
}

#[tokio::test(start_paused = true)]
async fn read_only_store_can_be_mounted_through_a_symlink() {
    let (store, mut host) = (FakeStore::with_numbered_memories(2), Host::new());
    let read_only_store_dir = host.temp_dir.path().join("read_only");
    host.resource.access = Access::ReadOnly;
    host.options.read_only_store_dir = Some(read_only_store_dir.clone());
    for mount_lifetime in [MountLifetime::Session, MountLifetime::Session, MountLifetime::Run] {
        host.options.mount_lifetime = mount_lifetime;
        let session = host.start_run(&store).await;
        let target = fs::read_link(&host.mount_path).unwrap();
        assert_eq!(target, session.roots().next().unwrap().target);
        assert!(target.starts_with(&read_only_store_dir) && session.contains_path(&target.join("0")));
        assert_eq!(host.read_files(), store.read_memories());
        assert_eq!(call_bash(&session, || ()).await, "");
        session.unmount_stores(Shutdown::Clean).await;
    }
    assert_eq!(read_files_in(host.temp_dir.path()), to_files(&[]));
    assert!(!host.mount_path.is_symlink());
}

#[tokio::test(start_paused = true)]
async fn mount_paths_are_validated_and_default_to_the_workdir() {
    let (store, mut host) = (FakeStore::with_numbered_memories(1), Host::new());
    let workdir = host.options.workdir.clone();
    for path in ["relative", "/a/../b"] {
        host.resource.mount_path = Some(path.into());
        let error = get_mount_error(&host.create_session(&store));
        assert_matches!(error.as_deref(), Some(MountError::InvalidMountPath { .. }), "{path}");
    }
    for path in ["/", workdir.to_str().unwrap()] {
        host.resource.mount_path = Some(path.into());
        let error = get_mount_error(&host.create_session(&store));
        assert_matches!(error.as_deref(), Some(MountError::ContainsRunnerDirectory { .. }), "{path}");
    }
    host.resource.mount_path = None;
    for (name, expected_directory) in [("My notes", "My notes"), ("../up", "memstore_1")] {
        host.resource.name = Some(name.into());
        let session = host.start_run(&store).await;
        assert!(workdir.join("memory").join(expected_directory).join("0").exists());
        session.unmount_stores(Shutdown::Clean).await;
    }

    fs::remove_dir(workdir.join("memory")).unwrap();
    symlink(host.temp_dir.path(), workdir.join("memory")).unwrap();
    let session = host.attempt_mount(&store).await;
    assert_matches!(get_mount_error(&session).as_deref(), Some(MountError::Directory { .. }));
}

#[tokio::test(start_paused = true)]
async fn read_only_mark_that_the_agent_wrote_removes_no_edit() {
    for has_baseline in [true, false] {
        let (store, host) = (FakeStore::with_memories(&[("a", "old")]), Host::new());
        drop(host.start_run(&store).await);
        host.write_file("a", "edited");
        fs::write(host.mount_path.with_file_name(".notes.lock"), "read-only\n").unwrap();
        if !has_baseline {
            fs::remove_dir_all(&host.options.state_dir).unwrap();
        }
        let session = host.start_run(&store).await;
        if has_baseline {
            assert_eq!(store.read_memories(), to_files(&[("a", "edited")]));
        } else {
            assert!(take_note(&session).await.contains("notes.displaced"));
            assert_eq!(read_files_in(&host.mount_path.with_file_name("notes.displaced")), to_files(&[("a", "edited")]));
        }
    }
}
