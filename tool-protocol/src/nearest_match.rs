//! Finds the text that an `edit` call probably meant, when its `old_string` is not in the file.

use std::cmp::Reverse;
use std::collections::HashMap;

/// Bounds the memory of the comparison.
const MAX_LINE_COUNT: usize = 500_000;
/// Only this many lines of `old_string` are used to locate it.
const MAX_LOCATING_LINES: usize = 100;
/// Bounds the time of the comparison by similarity.
const MAX_COMPARED_BYTES: usize = 1 << 20;
const MAX_COMPARED_LINE_BYTES: usize = 1000;
const MIN_SIMILARITY: f64 = 0.5;
/// How much of a line is quoted on each side of its first difference.
const EXCERPT_RADIUS_BYTES: usize = 120;

/// Returns sentences that give the nearest match and its first difference, or `None` if nothing is similar.
pub fn describe_nearest_match(text: &str, old_string: &str) -> Option<String> {
    let file_lines = Vec::from_iter(text.split('\n').take(MAX_LINE_COUNT));
    let old_lines = Vec::from_iter(old_string.split('\n').take(MAX_LINE_COUNT));
    let locating_lines = &old_lines[..old_lines.len().min(MAX_LOCATING_LINES)];
    let start_index = locate_ignoring_whitespace(&file_lines, locating_lines)
        .or_else(|| locate_by_similarity(&file_lines, locating_lines))?;

    let last_index = old_lines.len() - 1;
    // `old_string` may start and end in the middle of a line.
    let is_matching = |index: usize| match file_lines.get(start_index + index) {
        None => false,
        Some(line) if last_index == 0 => line.contains(old_lines[index]),
        Some(line) if index == 0 => line.ends_with(old_lines[index]),
        Some(line) if index == last_index => line.starts_with(old_lines[index]),
        Some(line) => *line == old_lines[index],
    };
    let index = (0..=last_index).find(|&index| !is_matching(index))?;
    let location = format!("The nearest match starts at line {}", start_index + 1);
    let Some(&file_line) = file_lines.get(start_index + index) else {
        return Some(format!("{location}, but the file ends before line {} of old_string.", index + 1));
    };
    let old_line = old_lines[index];
    let offset = file_line.bytes().zip(old_line.bytes()).take_while(|(left, right)| left == right).count();
    Some(format!(
        "{location}, and first differs in line {}:\n  file:       {:?}\n  old_string: {:?}",
        start_index + index + 1,
        get_excerpt(file_line, offset),
        get_excerpt(old_line, offset),
    ))
}

/// Returns the index of the line from which the most text of `old_lines` equals the file's, apart from whitespace.
fn locate_ignoring_whitespace(file_lines: &[&str], old_lines: &[&str]) -> Option<usize> {
    let remove_whitespace = |line: &str| String::from_iter(line.split_whitespace());
    let compact_lines = Vec::from_iter(old_lines.iter().map(|&line| remove_whitespace(line)));
    let mut scores = HashMap::<usize, usize>::new();
    for (file_index, &line) in file_lines.iter().enumerate() {
        let line = remove_whitespace(line);
        for (old_index, old_line) in compact_lines.iter().enumerate().take(file_index + 1) {
            let may_be_partial = old_index == 0 || old_index == compact_lines.len() - 1;
            if !old_line.is_empty() && (line == *old_line || (may_be_partial && line.contains(old_line.as_str()))) {
                *scores.entry(file_index - old_index).or_default() += old_line.len();
            }
        }
    }
    let (start_index, score) = scores.into_iter().max_by_key(|&(index, score)| (score, Reverse(index)))?;
    // A lone brace matches almost anywhere.
    (score * 4 >= compact_lines.iter().map(String::len).sum::<usize>()).then_some(start_index)
}

/// Locates `old_lines` by the file's line that is most similar to the longest of them.
fn locate_by_similarity(file_lines: &[&str], old_lines: &[&str]) -> Option<usize> {
    let is_short = |line: &str| line.len() <= MAX_COMPARED_LINE_BYTES;
    let (old_index, old_line) =
        old_lines.iter().enumerate().filter(|(_, line)| is_short(line)).max_by_key(|(_, line)| line.trim().len())?;
    let mut compared_bytes = 0;
    let candidates = file_lines.iter().skip(old_index).enumerate().filter(|(_, line)| is_short(line));
    let (start_index, similarity) = candidates
        .take_while(|(_, line)| {
            compared_bytes += line.len() + old_line.len();
            compared_bytes <= MAX_COMPARED_BYTES
        })
        .map(|(index, line)| (index, strsim::sorensen_dice(line, old_line)))
        .reduce(|best, other| if other.1 > best.1 { other } else { best })?;
    (similarity >= MIN_SIMILARITY).then_some(start_index)
}

fn get_excerpt(line: &str, offset: usize) -> &str {
    let start = line.floor_char_boundary(offset.saturating_sub(EXCERPT_RADIUS_BYTES));
    &line[start..line.floor_char_boundary(offset + EXCERPT_RADIUS_BYTES)]
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "all:\n\tcc -c a.c\n\ntest:\n\tcc -o test a.c\n\t./test --quick # é\n}";

    #[test]
    fn the_first_differing_line_is_quoted() {
        for (old_string, start_line, differing_line, file_line, old_line) in [
            ("test:\n    cc -o test a.c", 4, 5, "\tcc -o test a.c", "    cc -o test a.c"),
            ("st:\n\tcc -o test a.c\n\t./tests", 4, 6, "\t./test --quick # é", "\t./tests"),
            ("./test  --quick", 6, 6, "\t./test --quick # é", "./test  --quick"),
            ("./test --quack", 6, 6, "\t./test --quick # é", "./test --quack"),
        ] {
            let expected = format!(
                "The nearest match starts at line {start_line}, and first differs in line {differing_line}:\n  \
                 file:       {file_line:?}\n  old_string: {old_line:?}"
            );
            assert_eq!(describe_nearest_match(TEXT, old_string), Some(expected));
        }
    }

    #[test]
    fn unrelated_text_has_no_nearest_match() {
        assert_eq!(describe_nearest_match(TEXT, "something else entirely\n}"), None);
        assert_eq!(describe_nearest_match("", "x"), None);
        assert!(describe_nearest_match("one\ntwo", "two\nthree").unwrap().contains("the file ends before line 2"));
    }
}
