//! Users' names in the commands that Ebb suggests.

/// As one word of a POSIX shell.
pub fn quoted(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:@,".contains(c);
    match !text.is_empty() && text.chars().all(is_plain) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// As a command's last argument, which must not pass for a flag.
pub fn last_argument(text: &str) -> String {
    format!("{}{}", if text.starts_with('-') { "-- " } else { "" }, quoted(text))
}

/// A sentence's text and its commands in turn. Those stand between backquotes.
pub fn split_at_commands(sentence: &str) -> Vec<&str> {
    let (mut is_command, mut is_quoted, mut is_escaped) = (false, false, false);
    let is_border = |c: char| {
        match c {
            _ if std::mem::take(&mut is_escaped) => return false,
            '\'' if is_command => is_quoted = !is_quoted,
            '\\' if is_command && !is_quoted => is_escaped = true,
            '`' if !is_quoted => is_command = !is_command,
            _ => {}
        }
        c == '`' && !is_quoted
    };
    sentence.split(is_border).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_ends_its_command_or_its_word() {
        let command = format!("ebb peer resume {}", last_argument("-it's `x` $y"));
        assert_eq!(command, r"ebb peer resume -- '-it'\''s `x` $y'");
        let sentence = format!("n1's link: run `{command}` now");
        assert_eq!(split_at_commands(&sentence), ["n1's link: run ", &command, " now"]);
    }
}
