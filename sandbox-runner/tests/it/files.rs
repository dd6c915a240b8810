//! The `read`, `write` and `edit` tools, and the roots that confine every file tool.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tool_protocol::Root;

use crate::fixture::{TestSession, assert_contains, build_call, get_text};

fn build_read_input(path: &str) -> Value {
    json!({"file_path": path})
}

fn build_write_input(path: &str) -> Value {
    json!({"file_path": path, "content": "new"})
}

fn build_edit_input(path: &str, old: &str, new: &str) -> Value {
    json!({"file_path": path, "old_string": old, "new_string": new})
}

fn get_mode(path: PathBuf) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

/// Creates a file of `size` bytes that starts with `prefix` and uses almost no disk space.
pub fn create_sparse_file(session: &TestSession, name: &str, prefix: &[u8], size: u64) {
    session.write_file(name, prefix);
    let file = fs::File::options().write(true).open(session.workdir.join(name));
    file.unwrap().set_len(size).unwrap();
}

#[tokio::test]
async fn write_creates_files_with_the_modes_of_bash_and_preserves_existing_modes() {
    let session = TestSession::start().await;
    session.run_bash("mkdir reference; >reference/f; cd /").await;
    let input = json!({"file_path": "a/b/é.txt", "content": "é\r\n"});
    assert_eq!(session.expect_success("write", input).await, "wrote 4 bytes to a/b/é.txt");
    assert_eq!(session.expect_success("read", build_read_input("a/x/../b/é.txt")).await, "é\r\n");
    let file = session.workdir.join("a/b/é.txt");
    let expected_modes = ["reference/f", "reference"].map(|name| get_mode(session.workdir.join(name)));
    assert_eq!([get_mode(file.clone()), get_mode(session.workdir.join("a/b"))], expected_modes);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o775)).unwrap();
    session.expect_success("write", build_write_input(file.to_str().unwrap())).await;
    assert_eq!(get_mode(file), 0o775);
    assert_eq!(fs::read_dir(session.workdir.join("a/b")).unwrap().count(), 1);
}

#[tokio::test]
async fn oversized_input_is_rejected_and_later_calls_work() {
    let session = TestSession::start().await;
    let mut oversized_call = build_call("write", &json!({}));
    let input = format!(r#"{{"file_path":"f","content":"{}"}}"#, "x".repeat(32 << 20));
    oversized_call.input = serde_json::value::RawValue::from_string(input).unwrap();
    assert_contains(&get_text(&session.send_call(oversized_call).await), "exceeds the limit of 32 MiB");
    assert_eq!(session.run_bash("ls").await, "");
}

#[tokio::test]
async fn read_selects_lines() {
    let session = TestSession::start().await;
    session.write_file("f", "a\nb\r\nc\n");
    for (range, expected) in [
        (json!([]), "a\nb\r\nc\n"),
        (json!([2, 2]), "b\r"),
        (json!([-5, 1]), "a"),
        (json!([2, 3]), "b\r\nc"),
        (json!([3, 0]), "c\n"),
        (json!([3, 99]), "c\n"),
        (json!([3, 2]), ""),
        (json!([9, -1]), ""),
    ] {
        let input = json!({"file_path": "f", "view_range": range});
        assert_eq!(session.expect_success("read", input).await, expected, "{range}");
    }
    for range in [json!([1]), json!([1, 2, 3]), json!("1-2"), json!([1, "2"])] {
        let input = json!({"file_path": "f", "view_range": range});
        assert_contains(&session.expect_error("read", input).await, "view_range");
    }
    session.write_file("binary", b"\xe9\0");
    assert_contains(&session.expect_error("read", build_read_input("binary")).await, "is binary");
    assert_contains(&session.expect_error("edit", build_edit_input("binary", "a", "b")).await, "is a binary file");
}

#[tokio::test]
async fn read_limits_text_and_suggests_a_view_range() {
    let session = TestSession::start().await;
    session.write_file("full", "x".repeat(110_000));
    assert_eq!(session.expect_success("read", build_read_input("full")).await.len(), 110_000);
    session.write_file("long", (0..30_000).map(|index| format!("{index:09}\n")).collect::<String>());
    assert_contains(&session.expect_error("read", build_read_input("long")).await, "is 300000 bytes");
    let build_range_input = |first, last| json!({"file_path": "long", "view_range": [first, last]});
    assert_contains(&session.expect_error("read", build_range_input(11, 0)).await, "fits is [11, 11010]");
    assert_eq!(session.expect_success("read", build_range_input(11, 11010)).await.len(), 109_999);
    assert_eq!(session.expect_success("read", build_range_input(6554, 6555)).await, "000006553\n000006554");

    create_sparse_file(&session, "huge", b"", 1 << 40);
    assert_contains(&session.expect_error("read", build_read_input("huge")).await, "view_range");
    let first_line_input = json!({"file_path": "huge", "view_range": [1, 1]});
    assert_contains(&session.expect_error("read", first_line_input).await, "line 1 of huge alone");
    assert_contains(&session.expect_error("edit", build_edit_input("huge", "a", "b")).await, "16777216-byte");
}

#[tokio::test]
async fn other_encodings_are_read_and_keep_their_bytes_in_an_edit() {
    let session = TestSession::start().await;
    let encode_utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for (before, after) in [
        (b"caf\xe9\r\n\xb5 = 1\r\n".to_vec(), b"caf\xe9\r\n\xb5 = \xbd\r\n".to_vec()),
        (encode_utf16("\u{feff}café\r\nµ = 1\r\n"), encode_utf16("\u{feff}café\r\nµ = ½\r\n")),
    ] {
        session.write_file("f", before);
        assert_eq!(session.expect_success("read", build_read_input("f")).await, "café\r\nµ = 1\r\n");
        assert_eq!(session.expect_success("read", json!({"file_path": "f", "view_range": [2, 2]})).await, "µ = 1\r");
        session.expect_success("edit", build_edit_input("f", "µ = 1", "µ = ½")).await;
        assert_eq!(session.read_file("f"), after);
    }
}

#[tokio::test]
async fn edit_changes_a_large_source_file() {
    let session = TestSession::start().await;
    let filler = "let x = 1;\n".repeat(45_000);
    session.write_file("f", format!("{filler}old\n"));
    session.expect_success("edit", build_edit_input("f", "old", "new")).await;
    assert!(session.read_file("f") == format!("{filler}new\n").as_bytes());
}

#[tokio::test]
async fn failed_edit_shows_the_nearest_match() {
    let session = TestSession::start().await;
    session.write_file("Makefile", "all: a\n\ntest:\n\t./run a\n");
    let output = session.expect_error("edit", build_edit_input("Makefile", "test:\n    ./run a", "")).await;
    assert_contains(&output, "starts at line 3, and first differs in line 4:");
    assert_contains(&output, "file:       \"\\t./run a\"\n  old_string: \"    ./run a\"");
    assert_contains(&session.expect_error("edit", build_edit_input("Makefile", " a", "")).await, "lines [1, 4]");
}

#[tokio::test]
async fn missing_path_gets_a_similar_name() {
    let session = TestSession::start().await;
    for name in ["cafe\u{301}.txt", "src/README.md", "src/config.yaml", "src/handler.rs"] {
        session.write_file(name, "");
    }
    for (path, expected) in [
        ("caf\u{e9}.txt", "/cafe\\u{301}.txt\"? Its name looks the same"),
        ("src/readme.md", "/src/README.md\"?"),
        ("src/config.json", "/src/config.yaml\"?"),
        ("src/handlers.rs", "/src/handler.rs\"?"),
        ("SRC/handler.rs", "/src\"?"),
        ("unrelated", "A relative path starts at"),
        ("src", "list it with glob"),
    ] {
        assert_contains(&session.expect_error("read", build_read_input(path)).await, expected);
    }
}

#[tokio::test]
async fn splitting_a_hard_link_is_reported() {
    let session = TestSession::start().await;
    session.run_bash("printf old >f; ln f g").await;
    assert_contains(&session.expect_success("edit", build_edit_input("f", "old", "new")).await, "1 other hard link");
    assert_eq!([session.read_file("f"), session.read_file("g")], [b"new", b"old"]);
}

#[tokio::test]
async fn with_the_file_system_as_a_root_the_tools_reach_what_bash_reaches() {
    let session = TestSession::start_with_config(|temp_dir, config| {
        config.roots = vec![
            Root { path: "/".into(), target: "/".into(), read_only: false },
            Root { path: temp_dir.join("data"), target: temp_dir.join("data"), read_only: true },
        ];
    })
    .await;
    session.write_file("../data/f", "old");
    session.write_file("../outside/f", "old");
    session
        .run_bash("ln -s $(dirname $PWD)/outside absolute; ln -s ../outside relative; ln -s $PWD/../data data")
        .await;
    let outside_file = session.temp_dir.path().join("outside/f");
    for path in [outside_file.to_str().unwrap(), "absolute/f", "relative/f"] {
        session.write_file("../outside/f", "old");
        session.expect_success("edit", build_edit_input(path, "old", "new")).await;
        assert_eq!(session.expect_success("read", build_read_input(path)).await, "new");
    }
    let link_path = session.workdir.join("absolute/f").display().to_string();
    let output = session.expect_success("grep", json!({"pattern": "new", "path": "absolute"})).await;
    assert_eq!(output, format!("{link_path}:1:new"));
    assert_eq!(session.expect_success("glob", json!({"pattern": "absolute/*"})).await, link_path);

    for path in ["../data/f", "data/f", "data/new", "absolute/../../data/f"] {
        assert_contains(&session.expect_error("write", build_write_input(path)).await, "inside a read-only directory");
    }
    assert_eq!(session.expect_success("read", build_read_input("data/f")).await, "old");
    assert_contains(&session.expect_success("read", build_read_input("/proc/meminfo")).await, "MemTotal");
    for path in ["/proc/self/environ", "/proc/thread-self/environ"] {
        assert_contains(&session.expect_error("read", build_read_input(path)).await, "own process is private");
    }
}

#[tokio::test]
async fn edit_preserves_bytes_outside_the_match() {
    let session = TestSession::start().await;
    for (before, old, new, after) in [
        ("\u{feff}a\r\nb\r\nc", "b", "é", "\u{feff}a\r\né\r\nc"),
        ("a\r\nb\r\n", "a\nb", "1\n2\n3", "1\r\n2\r\n3\r\n"),
        ("a\r\nb\r\n", "a\r\n", "a\n", "a\nb\r\n"),
        ("a\r\nb\nc\r", "b", "1\n2", "a\r\n1\n2\nc\r"),
        ("aaa", "aa", "$0", "$0a"),
    ] {
        session.write_file("f", before);
        let output = session.expect_success("edit", build_edit_input("f", old, new)).await;
        assert_eq!(output, "edited f (1 replacement(s))");
        assert_eq!(session.read_file("f"), after.as_bytes());
    }
    session.write_file("f", "a-a-a");
    let replace_all_input = json!({"file_path": "f", "old_string": "a", "new_string": "", "replace_all": true});
    assert_eq!(session.expect_success("edit", replace_all_input).await, "edited f (3 replacement(s))");
    assert_eq!(session.read_file("f"), b"--");
}

#[tokio::test]
async fn rejected_change_modifies_no_file() {
    let session = TestSession::start().await;
    session.write_file("f", "a-a");
    session.write_file("latin1", b"caf\xe9");
    let build_replace_all_input =
        |old: &str, new: &str| json!({"file_path": "f", "old_string": old, "new_string": new, "replace_all": true});
    for (tool, input, expected) in [
        ("edit", build_edit_input("f", "z", "y"), "edit: old_string not found in f"),
        ("edit", build_edit_input("f", "a", "b"), "appears 2 times in f (must be unique)"),
        ("edit", build_replace_all_input("", "x"), "old_string must not be empty"),
        ("edit", build_replace_all_input("a", &"x".repeat(8 << 20)), "would make f 16777217 bytes"),
        ("edit", json!({"file_path": "f", "old_string": "-"}), "new_string is required"),
        ("edit", build_edit_input("latin1", "c", "→"), "lacks a character of new_string"),
        ("edit", build_edit_input("d/none", "a", "b"), "edit: no such file or directory: \"d/none\""),
        ("write", build_read_input("f"), "content is required"),
        ("write", json!({"file_path": "f", "content": 1}), "content: invalid type"),
        ("write", json!(["f", "x"]), "must be an object"),
        ("write", build_write_input(""), "empty"),
        ("write", build_write_input("."), "not a regular file"),
        ("write", build_write_input("d/"), "names a directory"),
        ("write", build_write_input("f/x"), "not a directory"),
        ("write", build_write_input("a\nb"), "control or text-direction"),
        ("write", build_write_input("a\u{202e}b"), "control or text-direction"),
        ("write", build_write_input(&"d/".repeat(129)), "128 levels"),
        ("write", build_write_input(&"d".repeat(4097)), "4096 bytes"),
        ("delete", build_read_input("f"), "no such tool"),
    ] {
        assert_contains(&session.expect_error(tool, input).await, expected);
    }
    assert_eq!((session.read_file("f"), session.read_file("latin1")), (b"a-a".into(), b"caf\xe9".into()));
    assert_eq!(session.run_bash("ls -A").await, "f\nlatin1");
}

#[tokio::test]
async fn fifos_and_devices_are_rejected_without_being_opened() {
    let session = TestSession::start_with_config(|_, config| {
        config.roots.push(Root { path: "/dev".into(), target: "/dev".into(), read_only: true })
    })
    .await;
    session.run_bash("mkfifo fifo").await;
    for (tool, input) in [
        ("read", build_read_input("fifo")),
        ("read", build_read_input("/dev/zero")),
        ("read", build_read_input(".")),
        ("write", build_write_input("fifo")),
        ("edit", build_edit_input("fifo", "a", "b")),
        ("grep", json!({"pattern": "a", "path": "fifo"})),
    ] {
        assert_contains(&session.expect_error(tool, input).await, "not a regular file");
    }
    assert_eq!(session.expect_success("grep", json!({"pattern": "a"})).await, "no matches");
}

#[tokio::test]
async fn paths_cannot_escape_their_root() {
    let session = TestSession::start().await;
    session.write_file("../outside", "secret");
    session.write_file("../work-sibling/f", "secret");
    session.write_file("d/f", "inside");
    session.run_bash(
        "ln -s d/f near; ln -s ../near d/back; ln -s ../outside out; ln -s .. up; ln -s $PWD/d/f abs; ln -s loop loop",
    )
    .await;
    let outside = session.temp_dir.path().join("outside");
    for path in ["../outside", "../work-sibling/f", outside.to_str().unwrap(), "out", "up/outside", "abs"] {
        for (tool, input) in [
            ("read", build_read_input(path)),
            ("write", build_write_input(path)),
            ("edit", build_edit_input(path, "s", "x")),
            ("grep", json!({"pattern": ".", "path": path})),
            ("glob", json!({"pattern": "*", "path": path})),
        ] {
            let output = session.expect_error(tool, input).await;
            assert_contains(&output, "path leads outside the root");
            assert_contains(&output, &format!("{:?}", session.workdir));
        }
    }
    assert_eq!(session.read_file("../outside"), b"secret");
    assert_contains(&session.expect_error("read", build_read_input("loop")).await, "symbolic links");
    assert_eq!(session.expect_success("read", build_read_input("d/back")).await, "inside");
    session.expect_success("write", build_write_input("d/back")).await;
    assert_eq!(session.read_file("d/f"), b"new");
    assert!(session.workdir.join("d/back").is_symlink());
}

#[tokio::test]
async fn additional_roots_can_be_read_only_nested_or_redirected() {
    let session = TestSession::start_with_config(|temp_dir, config| {
        config.roots = vec![
            Root { path: temp_dir.join("extra"), target: temp_dir.join("extra"), read_only: false },
            Root { path: temp_dir.join("work/vendor"), target: temp_dir.join("work/vendor"), read_only: true },
            Root { path: temp_dir.join("mount"), target: temp_dir.join("real"), read_only: true },
        ];
    })
    .await;
    for name in ["../extra/f", "vendor/f", "../real/f"] {
        session.write_file(name, "old");
    }
    symlink("vendor", session.workdir.join("alias")).unwrap();
    session.expect_success("write", build_write_input("../extra/f")).await;
    for path in ["vendor/f", "alias/f", "../mount/f", "../real/f"] {
        assert_eq!(session.expect_success("read", build_read_input(path)).await, "old");
        for (tool, input) in [("write", build_write_input(path)), ("edit", build_edit_input(path, "o", "x"))] {
            assert_contains(&session.expect_error(tool, input).await, "inside a read-only directory");
        }
    }
    let output = session.expect_success("glob", json!({"pattern": "*", "path": "../mount"})).await;
    assert_eq!(Path::new(&output), session.temp_dir.path().join("mount/f"));
}
