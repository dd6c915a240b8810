use std::path::Path;

use serde_json::json;
use serde_json::value::to_raw_value;

use crate::bash::{DEFAULT_MAX_TIMEOUT, get_timeout_extension};
use crate::file_change::{AppliedChange, FileChange};
use crate::framing::MAX_FRAME_BYTES;
use crate::messages::{Reply, Request};
use crate::testing::chunking::{for_each_mutation, for_each_partition, for_each_split};
use crate::testing::invariants::{RoundTrip, assert_framing_invariants, reencode_frames};

// These samples are also the fuzzer's seed corpus.
const REQUEST_FRAMES: &[u8] = include_bytes!("../samples/requests.bin");
const REPLY_FRAMES: &[u8] = include_bytes!("../samples/replies.bin");

#[test]
fn decoded_frames_do_not_depend_on_chunk_boundaries() {
    let expect_frames = |frames: &[u8]| RoundTrip { frames: frames.to_vec(), has_invalid_frame: false };
    let ready_frame = b"\0\0\0\x07\"Ready\"";
    for_each_partition(&[&ready_frame[..], b"\0\0"].concat(), |chunks| {
        assert_eq!(reencode_frames::<Reply>(chunks), expect_frames(ready_frame));
    });
    for_each_split(REQUEST_FRAMES, |chunks| {
        assert_eq!(reencode_frames::<Request>(chunks), expect_frames(REQUEST_FRAMES));
    });
    for_each_split(REPLY_FRAMES, |chunks| {
        assert_eq!(reencode_frames::<Reply>(chunks), expect_frames(REPLY_FRAMES));
    });
}

#[test]
fn oversized_frame_is_rejected_from_its_header_alone() {
    let is_rejected = |length: usize| reencode_frames::<Reply>(&[&(length as u32).to_be_bytes()]).has_invalid_frame;
    assert!(!is_rejected(MAX_FRAME_BYTES));
    assert!(is_rejected(MAX_FRAME_BYTES + 1));
}

#[test]
fn framing_invariants_hold_for_mutated_frames() {
    for_each_mutation(REQUEST_FRAMES, assert_framing_invariants);
    for_each_mutation(REPLY_FRAMES, assert_framing_invariants);
}

#[test]
fn file_change_applies_without_a_file_system() {
    let parse_change = |tool_name, input| FileChange::parse(tool_name, &to_raw_value(&input).unwrap());
    assert!(parse_change("read", json!({"file_path": "f", "content": "new"})).is_none());
    assert!(parse_change("write", json!({"file_path": "f"})).is_none());

    let change = parse_change("edit", json!({"file_path": "../m/./f", "old_string": "a", "new_string": "b"})).unwrap();
    assert_eq!(change.resolve_path(Path::new("/work")), Path::new("/m/f"));
    let expected = AppliedChange { content: b"cbt".into(), message: "edited ../m/./f (1 replacement(s))".into() };
    assert_eq!(change.apply(Some(b"cat")), Ok(expected));
    assert_eq!(change.apply(None).unwrap_err().to_string(), "no such file or directory: \"../m/./f\"");
}

#[test]
fn timeout_extension_is_the_honoured_timeout_beyond_the_default() {
    for (input, expected_seconds) in [
        (json!({"command": "make"}), 0),
        (json!({"timeout_ms": 1000}), 0),
        (json!({"timeout_ms": "600000"}), 0),
        (json!({"timeout_ms": 600_000}), 305),
        (json!({"timeout_ms": 1e300}), 3305),
    ] {
        let actual = get_timeout_extension(&to_raw_value(&input).unwrap(), DEFAULT_MAX_TIMEOUT);
        assert_eq!(actual.as_secs(), expected_seconds, "{input}");
    }
}
