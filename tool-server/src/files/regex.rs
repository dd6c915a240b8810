//! Compiles the pattern of a `grep` call.
//!
//! With Unicode, a pattern that contains `\w` takes several milliseconds to compile, which is longer than most
//! searches. Such a pattern is first compiled for ASCII. That gives the same matches in ASCII text, and the Unicode
//! form is compiled only when a thread reaches other text.

use std::sync::OnceLock;

use grep_regex::{Error, RegexMatcher, RegexMatcherBuilder};

const MAX_COMPILED_REGEX_BYTES: usize = 10 << 20;

/// A valid pattern, which the threads of a search share.
pub struct SearchPattern<'a> {
    text: &'a str,
    ascii_matcher: Option<RegexMatcher>,
    unicode_matcher: OnceLock<Result<RegexMatcher, Error>>,
}

impl<'a> SearchPattern<'a> {
    pub fn compile(text: &'a str) -> Result<Self, Error> {
        // These escapes can name a character outside ASCII, which may match an ASCII letter in another case.
        let is_ascii = text.is_ascii() && ![r"\x", r"\u", r"\U"].iter().any(|escape| text.contains(*escape));
        let is_slow = text.contains(r"\w") || text.contains(r"\W");
        let ascii_matcher = if is_ascii && is_slow { create_builder().unicode(false).build(text).ok() } else { None };
        let unicode_matcher = match ascii_matcher {
            Some(_) => OnceLock::new(),
            None => OnceLock::from(Ok(create_builder().build(text)?)),
        };
        Ok(Self { text, ascii_matcher, unicode_matcher })
    }

    /// Returns the error of the Unicode form, if a thread needed it and it exceeded the size limit.
    pub fn into_result(self) -> Result<(), Error> {
        self.unicode_matcher.into_inner().transpose().map(drop)
    }
}

/// One thread's matchers. Each is a clone, so that the threads do not contend for its cache.
pub struct ThreadMatchers<'a> {
    pattern: &'a SearchPattern<'a>,
    ascii_matcher: Option<RegexMatcher>,
    unicode_matcher: Option<RegexMatcher>,
}

impl<'a> ThreadMatchers<'a> {
    pub fn new(pattern: &'a SearchPattern<'a>) -> Self {
        Self { pattern, ascii_matcher: pattern.ascii_matcher.clone(), unicode_matcher: None }
    }

    /// Returns the matcher for a file, given its `content` if all of it is in memory. For `None`, see
    /// [`SearchPattern::into_result`].
    pub fn select_matcher(&mut self, content: Option<&[u8]>) -> Option<&RegexMatcher> {
        if self.ascii_matcher.is_some() && content.is_some_and(<[u8]>::is_ascii) {
            return self.ascii_matcher.as_ref();
        }
        if self.unicode_matcher.is_none() {
            let result = self.pattern.unicode_matcher.get_or_init(|| create_builder().build(self.pattern.text));
            self.unicode_matcher = result.as_ref().ok().cloned();
        }
        self.unicode_matcher.as_ref()
    }
}

fn create_builder() -> RegexMatcherBuilder {
    let mut builder = RegexMatcherBuilder::new();
    builder
        .multi_line(true)
        // Makes `$` match before CRLF too.
        .crlf(true)
        .line_terminator(Some(b'\n'))
        .size_limit(MAX_COMPILED_REGEX_BYTES)
        .dfa_size_limit(MAX_COMPILED_REGEX_BYTES);
    builder
}
