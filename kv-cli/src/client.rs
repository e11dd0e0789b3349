//! The connection to the gateways, and the options that all client commands share.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use ebb_client::Options;

use crate::exit::{Failure, bad_input};
use crate::output::{self, Format};
use crate::parse::Bucket;

const PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct ClientArgs {
    /// The gateway to talk to, or several with commas between them, to fail over to
    #[arg(
        long,
        global = true,
        env = "EBB_ENDPOINT",
        default_value = "127.0.0.1:7700",
        value_name = "HOST:PORT",
        value_delimiter = ','
    )]
    pub endpoint: Vec<String>,
    /// How to print results; json is one message of the API a line
    #[arg(long, global = true, value_enum, default_value_t)]
    pub output: Format,
    /// Use TLS, trusting the system's authorities
    #[arg(long, global = true, env = "EBB_TLS")]
    tls: bool,
    /// Use TLS, trusting the authorities in this PEM file
    #[arg(long, global = true, env = "EBB_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// The name that the gateway's certificate must have [default: the endpoint's host]
    #[arg(long, global = true, env = "EBB_TLS_NAME", value_name = "NAME")]
    tls_name: Option<String>,
    /// A file that holds the token; or set EBB_TOKEN. No flag takes one, as others could see it
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .map_err(|error| bad_input(format!("cannot read {}: {error}", path.display())))
}

/// It fails as soon as each gateway has.
#[derive(Clone)]
pub struct Client {
    calls: ebb_client::Client,
    pub format: Format,
}

impl std::ops::Deref for Client {
    type Target = ebb_client::Client;

    fn deref(&self) -> &Self::Target {
        &self.calls
    }
}

impl Client {
    pub fn new(args: &ClientArgs) -> Result<Self> {
        Self::to(&args.endpoint, args)
    }

    /// Like [`Client::new`], for other gateways.
    pub fn to(addresses: &[String], args: &ClientArgs) -> Result<Self> {
        let token = args.token_file.as_deref().map(read).transpose()?;
        let options = Options {
            token: token.or(std::env::var("EBB_TOKEN").ok()),
            tls: args.tls,
            ca_cert: args.ca_cert.as_deref().map(read).transpose()?,
            tls_name: args.tls_name.clone(),
        };
        let calls = ebb_client::Client::connect(addresses, &options)?.without_retries();
        Ok(Self { calls, format: args.output })
    }

    /// For long work, which is to outlast a restart or an election.
    pub fn patient(&self) -> ebb_client::Client {
        self.within(PATIENCE)
    }

    /// A bare name is a bucket of the default type, which is easily given in place of a type.
    pub async fn note_if_type(&self, Bucket { bucket_type, name }: &Bucket) {
        let request = proto::v1::GetTypeRequest { bucket_type: name.clone() };
        // Any failure that matters is met again by the command's own call.
        if bucket_type == kv_core::records::address::DEFAULT_TYPE
            && !name.is_empty()
            && self.call(request).await.is_ok()
        {
            let name = output::plain(name);
            eprintln!(
                "Note: this is the bucket default/{name}. The buckets of the type {name} are \
                 written {name}/BUCKET."
            );
        }
    }
}

/// Says what is about to be removed and, unless `yes`, asks. With nobody to ask, it refuses.
pub fn confirm(what: &str, yes: bool) -> Result<()> {
    let what = output::plain(what);
    if yes {
        eprintln!("This will {what}.");
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Refused(format!("this would {what}; add --yes to go ahead")).into());
    }
    eprint!("This will {what}. Go ahead? [y/N] ");
    std::io::stderr().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Refused("nothing was changed".to_owned()).into()),
    }
}
