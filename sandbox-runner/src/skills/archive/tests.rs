use std::io::{Cursor, Write};
use std::os::unix::fs::PermissionsExt;
use std::{assert_matches, fs};

use tempfile::TempDir;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::*;

const CENTRAL_HEADER_SIGNATURE: &[u8; 4] = b"PK\x01\x02";
// The offsets of fields in a central directory header.
const METHOD_OFFSET: usize = 10;
const CRC_OFFSET: usize = 16;
const UNCOMPRESSED_SIZE_OFFSET: usize = 24;

/// Builds an archive in which every path has `content`. A `.sh` file has the setuid bit and one execute bit.
fn build_zip(paths: impl IntoIterator<Item = impl ToString>, content: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let method = if content.is_empty() { CompressionMethod::STORE } else { CompressionMethod::DEFLATE };
    let options = SimpleFileOptions::default().compression_method(method);
    for path in paths {
        let path = path.to_string();
        let mode = if path.ends_with(".sh") { 0o4641 } else { 0o666 };
        zip.start_file(path, options.unix_permissions(mode)).unwrap();
        zip.write_all(content).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// Overwrites a field of the first central directory header.
fn patch_header(mut zip: Vec<u8>, field_offset: usize, value: &[u8]) -> Vec<u8> {
    let header_offset = zip.array_windows().position(|bytes| bytes == CENTRAL_HEADER_SIGNATURE).unwrap();
    zip[header_offset + field_offset..][..value.len()].copy_from_slice(value);
    zip
}

fn unpack_to_temp_dir(zip: Vec<u8>) -> (TempDir, Result<(), ArchiveError>) {
    let temp_dir = tempfile::tempdir().unwrap();
    let result = unpack_archive(Cursor::new(zip), &ConfinedDir::open_trusted(temp_dir.path()).unwrap());
    (temp_dir, result)
}

/// Asserts that unpacking fails without writing anything, and returns the error.
fn expect_rejection(zip: Vec<u8>) -> ArchiveError {
    let (temp_dir, result) = unpack_to_temp_dir(zip);
    assert_eq!(fs::read_dir(&temp_dir).unwrap().count(), 0);
    result.unwrap_err()
}

#[test]
fn common_directory_is_stripped_and_only_the_execute_bit_is_kept() {
    let (temp_dir, result) = unpack_to_temp_dir(build_zip(["./pdf/SKILL.md", "pdf\\bin\\run.sh", "other/"], b"x"));
    result.unwrap();
    let read_mode = |path| fs::metadata(temp_dir.path().join(path)).unwrap().permissions().mode() & 0o7777;
    assert_eq!(["SKILL.md", "bin", "bin/run.sh"].map(read_mode), [0o600, 0o700, 0o700]);

    for paths in [["a/x", "SKILL.md"], ["a/x", "ab/x"]] {
        let (temp_dir, result) = unpack_to_temp_dir(build_zip(paths, b"x"));
        result.unwrap();
        assert!(paths.iter().all(|path| temp_dir.path().join(path).is_file()));
    }
}

#[test]
fn finder_metadata_is_skipped_and_does_not_prevent_stripping() {
    let paths = ["__MACOSX/._pdf", "pdf/SKILL.md", "__MACOSX/pdf/._SKILL.md", ".DS_Store", "pdf/.DS_Store"];
    let (temp_dir, result) = unpack_to_temp_dir(build_zip(paths, b"x"));
    result.unwrap();
    let names: Vec<_> = fs::read_dir(&temp_dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(names, ["SKILL.md"]);
}

#[test]
fn symlink_becomes_a_regular_file() {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.add_symlink("link", "../target", SimpleFileOptions::default()).unwrap();
    let (temp_dir, result) = unpack_to_temp_dir(zip.finish().unwrap().into_inner());
    result.unwrap();
    assert_eq!(fs::read(temp_dir.path().join("link")).unwrap(), b"../target");
}

#[test]
fn one_unsafe_path_rejects_the_whole_archive() {
    for path in ["../x", "a/../../x", "a\\..\\x", "/x", &"d/".repeat(200)] {
        assert_matches!(expect_rejection(build_zip(["SKILL.md", path], b"x")), ArchiveError::UnsafePath(_), "{path}");
    }
}

#[test]
fn limits_are_checked_before_anything_is_written() {
    let oversized = patch_header(build_zip(["a"], b"x"), UNCOMPRESSED_SIZE_OFFSET, &((1u32 << 30) + 1).to_le_bytes());
    assert_matches!(expect_rejection(oversized), ArchiveError::TooLarge);
    let bzip2 = patch_header(build_zip(["a"], b"x"), METHOD_OFFSET, &[12, 0]);
    assert_matches!(expect_rejection(bzip2), ArchiveError::UnsupportedCompression(_));
    let one_directory_per_file = build_zip((0..5001).map(|index| format!("{index}/f")), b"");
    assert_matches!(expect_rejection(one_directory_per_file), ArchiveError::TooManyEntries);
    let long_names = (0..150).map(|index| format!("{index}{}", "x".repeat(60_000)));
    assert_matches!(expect_rejection(build_zip(long_names, b"")), ArchiveError::TooManyEntries);
    assert_matches!(expect_rejection(build_zip(["only/"], b"")), ArchiveError::Empty);
    assert_matches!(expect_rejection(b"<html>".to_vec()), ArchiveError::InvalidZip(_));
}

#[test]
fn entry_is_never_inflated_past_its_declared_size() {
    let zip_bomb = patch_header(build_zip(["a"], &[0; 1 << 20]), UNCOMPRESSED_SIZE_OFFSET, &100u32.to_le_bytes());
    let (temp_dir, result) = unpack_to_temp_dir(zip_bomb);
    assert!(result.is_err());
    assert!(fs::read(temp_dir.path().join("a")).unwrap_or_default().len() <= 100);
}

#[test]
fn crc_mismatch_is_an_error() {
    let (_, result) = unpack_to_temp_dir(patch_header(build_zip(["a"], b"text"), CRC_OFFSET, &[1, 2, 3, 4]));
    assert!(result.is_err());
}
