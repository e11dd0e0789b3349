//! How a failure is told: one sentence, and an exit code that a script can act on.

use std::io::ErrorKind;
use std::process::ExitCode;

use kv_core::Reason;
use tonic::Code;

/// A failure that the command itself finds.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Refused(String),
}

pub fn bad_input(message: impl Into<String>) -> anyhow::Error {
    Failure::BadInput(message.into()).into()
}

fn exit_code(code: Code) -> u8 {
    match code {
        Code::InvalidArgument | Code::OutOfRange => 2,
        Code::NotFound => 3,
        Code::Unavailable | Code::DeadlineExceeded | Code::ResourceExhausted => 4,
        Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => 5,
        Code::Unauthenticated | Code::PermissionDenied => 6,
        _ => 1,
    }
}

fn advice(error: &ebb_client::Error) -> &'static str {
    match error.reason {
        Reason::Unreachable if !error.is_answer => {
            "; start a node with `ebb serve` or `ebb dev`, or name one with --endpoint"
        }
        Reason::NoAnswer if !error.is_answer && error.may_have_applied => {
            "; a change may have applied. If the port has TLS, give --tls or --ca-cert"
        }
        Reason::NoAnswer if !error.is_answer => ". If the port has TLS, give --tls or --ca-cert",
        Reason::Unauthenticated => " (here: --token-file, or EBB_TOKEN)",
        _ => "",
    }
}

/// A gateway's sentence, with the command's flags for fields, and without the names of calls.
fn reworded(message: &str, command: &clap::Command) -> String {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_./".contains(byte);
    let (mut text, mut is_quoted, mut rest) = (String::new(), false, message);
    while let Some(first) = rest.chars().next() {
        let word = rest[..rest.bytes().take_while(is_in_word).count()].trim_end_matches('.');
        let (word, after) = rest.split_at(word.len().max(first.len_utf8()));
        let flag = word.replace('_', "-");
        let is_flag =
            flag != word && command.get_arguments().any(|it| it.get_long() == Some(&flag));
        is_quoted ^= word == "\"" && !text.ends_with('\\');
        rest = after;
        match after.strip_prefix(" or ").filter(|it| it.starts_with("`ebb ")) {
            Some(command) if first.is_ascii_uppercase() && !is_quoted => rest = command,
            _ if is_flag && !is_quoted => text += &format!("--{flag}"),
            _ => text += word,
        }
    }
    text
}

pub fn report(error: &anyhow::Error, command: &clap::Command) -> ExitCode {
    let mut code = Code::Unknown;
    let mut clauses = Vec::new();
    for cause in error.chain() {
        if cause
            .downcast_ref::<std::io::Error>()
            .is_some_and(|io| io.kind() == ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        if let Some(error) = cause.downcast_ref::<ebb_client::Error>() {
            let is_no_gateway = error.reason == Reason::OtherRelease && !error.is_answer;
            code = if is_no_gateway { Code::Unimplemented } else { error.code() };
            clauses.push(reworded(&error.message, command) + advice(error));
            break;
        }
        clauses.push(cause.to_string());
        code = match (cause.downcast_ref::<Failure>(), cause.downcast_ref::<kv_core::Error>()) {
            (Some(Failure::BadInput(_)), _) => Code::InvalidArgument,
            (Some(Failure::NotFound(_)), _) => Code::NotFound,
            (Some(Failure::Refused(_)), _) => Code::FailedPrecondition,
            (None, Some(error)) => proto::code(error.reason),
            (None, None) => code,
        };
    }
    eprintln!("error: {}", crate::output::plain(&clauses.join(": ")));
    ExitCode::from(exit_code(code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_become_flags_and_names_stay() {
        let command = clap::Command::new("x").arg(clap::Arg::new("it").long("no-undo"));
        let said =
            r#"no "no_undo" in t/no_undo, é; see ListTypes or `ebb type list`, n_val or no_undo."#;
        let told = r#"no "no_undo" in t/no_undo, é; see `ebb type list`, n_val or --no-undo."#;
        assert_eq!(reworded(said, &command), told);
    }
}
