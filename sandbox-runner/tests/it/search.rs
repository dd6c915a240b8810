//! The `glob` and `grep` tools.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use crate::fixture::{TestSession, assert_contains};

impl TestSession {
    /// Returns the lines of a search's result, with paths relative to the workdir.
    async fn run_search(&self, tool: &str, pattern: &str, path: Option<&str>) -> Vec<String> {
        let text = self.expect_success(tool, json!({"pattern": pattern, "path": path})).await;
        let prefix = format!("{}/", self.workdir.display());
        text.lines().map(|line| line.replace(&prefix, "")).collect()
    }

    fn create_file_with_mtime(&self, name: &str, mtime_seconds: u64) {
        self.write_file(name, "");
        let file = fs::File::open(self.workdir.join(name)).unwrap();
        file.set_modified(UNIX_EPOCH + Duration::from_secs(mtime_seconds)).unwrap();
    }
}

#[tokio::test]
async fn glob_matches_patterns_newest_first() {
    let session = TestSession::start().await;
    for (mtime_seconds, name) in (1..).zip(["a.rs", "src/b.rs", "src/x/c.ts", ".d.rs", "e[.md", "é.txt"]) {
        session.create_file_with_mtime(name, mtime_seconds);
    }
    session.run_bash("ln -s src link; ln -s / out; ln -s none broken").await;
    for (pattern, path, expected) in [
        ("*.rs", None, &[".d.rs", "a.rs"][..]),
        ("**/*.{rs,ts}", None, &[".d.rs", "src/x/c.ts", "src/b.rs", "a.rs"]),
        ("{src/x/*,a.{rs,c}}", None, &["src/x/c.ts", "a.rs"]),
        ("./src/**/[!b].?s", None, &["src/x/c.ts"]),
        ("*/*.rs", None, &["src/b.rs"]),
        ("link/*.rs", None, &["link/b.rs"]),
        ("[lob]*", None, &["link"]),
        ("**", Some("src/x"), &["src/x/c.ts"]),
        ("**/", Some("src"), &["src/x"]),
        ("e[.md", None, &["e[.md"]),
        ("é*", None, &["é.txt"]),
        ("*.go", None, &["no matches"]),
        ("*", Some("none"), &["no matches"]),
        ("a.rs/*", None, &["no matches"]),
    ] {
        assert_eq!(session.run_search("glob", pattern, path).await, expected, "{pattern}");
    }
    for (pattern, expected) in
        [("/etc/*", "outside the root"), ("/*", "outside the root"), ("../*", "'..'"), ("{a", "invalid"), ("", "1 to")]
    {
        assert_contains(&session.expect_error("glob", json!({"pattern": pattern})).await, expected);
    }
    session.write_file("two\nlines.x", "");
    assert_eq!(session.run_search("glob", "*.x", None).await, ["\"two\\nlines.x\""]);
    session.write_file("a\n\\n.y", "");
    assert_eq!(session.run_search("glob", "*.y", None).await, [r#""a\n\\n.y""#]);
}

#[tokio::test]
async fn glob_reports_truncation() {
    let session = TestSession::start().await;
    let format_name = |index: u64| format!("{}/{index}.txt", index % 2);
    (0..700).for_each(|index| session.create_file_with_mtime(&format_name(index), index));
    let mut lines = session.run_search("glob", "**/*.txt", None).await;
    assert_contains(&lines.pop().unwrap(), "200 newest of 700 matches");
    assert_eq!(lines, (500..700).rev().map(format_name).collect::<Vec<_>>());
}

#[tokio::test]
async fn grep_skips_ignored_and_binary_files_and_symlinks() {
    let session = TestSession::start().await;
    for name in ["a", "a.log", "keep.log", ".hidden", "sub/b", "sub/b.log", "sub/gen/c", "local", "../outside"] {
        session.write_file(name, "hit\n");
    }
    session.write_file("binary", "hit\0\n");
    session.write_file(".gitignore", "\u{feff}*.log\r\n!keep.log\r\n/sub/gen/\r\n");
    session.run_bash("ln -s ../outside link; ln -s .. up").await;
    assert_eq!(session.run_search("grep", "hit", None).await.len(), 8, "outside a repository");
    session.write_file(".git/info/exclude", "local");
    let expected = [".hidden:1:hit", "a:1:hit", "keep.log:1:hit", "sub/b:1:hit"];
    assert_eq!(session.run_search("grep", "hit", None).await, expected);
    assert_eq!(session.run_search("grep", "hit", Some("sub")).await, ["sub/b:1:hit"]);
    assert_eq!(session.run_search("grep", "hit", Some("sub/gen")).await, ["sub/gen/c:1:hit"]);
    assert_eq!(session.run_search("grep", "hit", Some(".hidden")).await, [".hidden:1:hit"]);
    session.write_file("sub/.ignore", "b\n!b.log");
    assert_eq!(session.run_search("grep", "hit", Some("sub")).await, ["sub/b.log:1:hit"]);
}

#[tokio::test]
async fn grep_searches_dot_files_and_reports_ignored_paths_after_a_miss() {
    let session = TestSession::start().await;
    for name in [".github/ci.yml", ".env.example", ".git/config", "sub/.git"] {
        session.write_file(name, "hit\n");
    }
    assert_eq!(session.run_search("grep", "hit", None).await, [".env.example:1:hit", ".github/ci.yml:1:hit"]);
    assert_eq!(session.run_search("grep", "built", None).await, ["no matches"]);
    session.write_file(".gitignore", "dist\n*.log");
    session.write_file("dist/a.js", "built");
    session.write_file("z.log", "built");
    let lines = session.run_search("grep", "built", None).await;
    assert_eq!(lines[0], "no matches");
    assert_contains(&lines[1], "2 ignored path(s) were not searched, such as dist.");
}

#[tokio::test]
async fn word_classes_match_in_ascii_and_in_other_text() {
    let session = TestSession::start().await;
    session.write_file("ascii", "a_word_z\na_-_z\n");
    session.write_file("unicode", "a_mötley_z\na_→_z\n");
    assert_eq!(session.run_search("grep", r"a_\w+_z", None).await, ["ascii:1:a_word_z", "unicode:1:a_mötley_z"]);
    assert_eq!(session.run_search("grep", r"_\W_", None).await, ["ascii:2:a_-_z", "unicode:2:a_→_z"]);
    assert_contains(&session.expect_error("grep", json!({"pattern": r"\w("})).await, "invalid regex");
}

#[tokio::test]
async fn glob_lists_the_files_of_the_project_first() {
    let session = TestSession::start().await;
    session.create_file_with_mtime("old.py", 1);
    session.create_file_with_mtime("src/app.py", 2);
    session.create_file_with_mtime("generated.py", 9000);
    session.create_file_with_mtime("build/a.py", 8000);
    (0..250).for_each(|index| session.create_file_with_mtime(&format!(".venv/lib/{index}.py"), 100 + index));
    session.write_file(".venv/pyvenv.cfg", "");
    let lines = session.run_search("glob", "**/*.py", None).await;
    assert_eq!(lines[..5], ["generated.py", "build/a.py", "src/app.py", "old.py", ".venv/lib/249.py"]);

    session.write_file(".git/HEAD", "");
    session.write_file(".gitignore", "build/\ngenerated.py");
    let lines = session.run_search("glob", "**/*.py", None).await;
    assert_eq!(lines[..5], ["src/app.py", "old.py", "generated.py", "build/a.py", ".venv/lib/249.py"]);
}

#[tokio::test]
async fn glob_matches_literal_brackets() {
    let session = TestSession::start().await;
    for name in ["app/[slug]/page.tsx", "app/[user-id]/[[...rest]].tsx"] {
        session.write_file(name, "");
    }
    for (pattern, expected) in [
        ("app/[slug]/*.tsx", "app/[slug]/page.tsx"),
        (r"app/\[slug\]/*.tsx", "app/[slug]/page.tsx"),
        ("**/[slug]/*.[jt]sx", "app/[slug]/page.tsx"),
        ("app/[user-id]/[[...rest]].tsx", "app/[user-id]/[[...rest]].tsx"),
    ] {
        assert_eq!(session.run_search("glob", pattern, None).await, [expected], "{pattern}");
    }
}

#[tokio::test]
async fn grep_handles_byte_order_marks_crlf_and_utf16() {
    let session = TestSession::start().await;
    session.write_file("bom", "\u{feff}café 1\n");
    session.write_file("crlf", "x\r\ncafé 2\r\n");
    session.write_file("large", format!("{}café 3", "filler\n".repeat(20_000)));
    let utf16 = "\u{feff}café 4\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    session.write_file("utf16", utf16.collect::<Vec<_>>());
    let expected = ["bom:1:café 1", "crlf:2:café 2", "large:20001:café 3", "utf16:1:café 4"];
    assert_eq!(session.run_search("grep", r"(?i)^CAF. \d$", None).await, expected);
    assert_eq!(session.run_search("grep", "--none", None).await, ["no matches"]);
    assert_contains(&session.expect_error("grep", json!({"pattern": "("})).await, "invalid regex");
    let missing_path_input = json!({"pattern": "a", "path": "none"});
    assert_contains(
        &session.expect_error("grep", missing_path_input).await,
        "grep: no such file or directory: \"none\"",
    );
}

#[tokio::test]
async fn grep_bounds_its_output_and_its_memory() {
    let session = TestSession::start().await;
    session.write_file("minified", format!("{0}needle{0}\n", "x".repeat(200_000)));
    let lines = session.run_search("grep", "needle", None).await;
    assert!(lines[0].contains("xneedlex") && lines[0].len() < 2100);
    session.write_file("many", "match\n".repeat(50_000));
    let text = session.expect_success("grep", json!({"pattern": "match"})).await;
    assert!(text.ends_with(":match\n[output truncated at 102400 bytes]"));
    assert!((102_000..102_500).contains(&text.len()));
    session.run_bash("truncate -s 1T huge").await;
    assert_contains(&session.run_search("grep", "needle", Some("huge")).await[0], "not searched to its end");
    assert_eq!(session.run_search("grep", "absent", None).await, ["no matches"]);
}
