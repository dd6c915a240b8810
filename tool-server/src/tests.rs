//! Tests of the decoders of a shell's output. `sandbox-runner/tests/it/` tests the tools through the real binary.

use tool_protocol::testing::chunking::{for_each_mutation, for_each_partition, for_each_split};

use crate::invariants::{CapturedOutput, assert_output_invariants, capture_chunks, decode_exit_code, sanitize_chunks};

/// This sample is also the fuzzer's seed corpus.
const SHELL_OUTPUT: &[u8] = include_bytes!("../samples/output.bin");

#[test]
fn sanitized_text_does_not_depend_on_chunk_boundaries() {
    for (bytes, expected) in [
        ("é\x1b[1;2m😀\r\n".as_bytes(), "é😀\n"),
        (b"a\x1b]8;u\x1b\\b\x1b(Bc", "abc"),
        (b"\x1b]open\nx\xc2\x85\xc2\xa0", "\nx\u{a0}"),
        (b"\xf0\x9f\x98a\xff\xe2\x82\xac\xe2\x82", "\u{fffd}a\u{fffd}€\u{fffd}"),
    ] {
        for_each_partition(bytes, |chunks| assert_eq!(sanitize_chunks(chunks), expected));
    }
}

#[test]
fn text_after_a_carriage_return_replaces_its_line() {
    for (text, expected) in
        [("a\n\r10%\r99%\nb", "a\n99%\nb"), ("1\r2\r", "2"), ("a\r\r\nb\r\n", "a\nb\n"), ("abc\r\x1b[Kd", "d")]
    {
        for_each_partition(text.as_bytes(), |chunks| assert_eq!(sanitize_chunks(chunks), expected));
    }
    let long_line = "x".repeat(20_000);
    assert_eq!(sanitize_chunks(&[long_line.as_bytes(), b"\ry\rz"]), format!("{long_line}\nz"));
}

#[test]
fn exit_code_does_not_depend_on_chunk_boundaries() {
    for_each_partition(b":0:5\nx:1:137\n", |chunks| assert_eq!(decode_exit_code(chunks), Some(137)));
    for_each_partition(b":11:0\n:1:2", |chunks| assert_eq!(decode_exit_code(chunks), None));
}

#[test]
fn output_limit_counts_utf16_units() {
    let text_at_limit = "😀".repeat(12);
    let expected = CapturedOutput { result: text_at_limit.clone(), file_content: None };
    assert_eq!(capture_chunks(&[text_at_limit.as_bytes()]), expected);

    let CapturedOutput { result, file_content } = capture_chunks(&[text_at_limit.as_bytes(), b"\n\nx"]);
    assert_eq!(file_content, Some(format!("{text_at_limit}\n\nx")));
    assert!(result.starts_with("😀😀😀😀😀😀\n\n... [1 lines truncated] Full output saved to: DIR/"));
    assert!(result.ends_with("...\n\n😀😀😀😀\n\nx"));
}

#[test]
fn output_invariants_hold_for_split_and_mutated_output() {
    for_each_split(SHELL_OUTPUT, assert_output_invariants);
    for_each_mutation(SHELL_OUTPUT, assert_output_invariants);
}
