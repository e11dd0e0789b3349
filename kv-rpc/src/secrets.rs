//! Reads a file that has secrets in it.

/// The parser's own message quotes the file, so this gives only the line, and what is `expected`.
pub fn from_secret_toml<T: serde::de::DeserializeOwned>(
    text: &[u8],
    expected: &str,
) -> Result<T, String> {
    toml::from_slice(text).map_err(|error| {
        let before = text.iter().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&&byte| byte == b'\n').count();
        format!("line {line} is not as expected; {expected}")
    })
}
