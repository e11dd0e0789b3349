//! A node's settings: flags, then `EBB_SECTION__KEY` variables, then a TOML file, then defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use config::{Config, Environment, File, FileFormat};
use kv_core::Name;
use kv_core::base::limits;
use kv_core::cluster::member::Role;
use kv_core::cluster::schedule::Schedule;
use kv_core::control::IfRestored;
use kv_core::layout::ring::Ring;
use kv_core::policy::erasure::Deadline;
use kv_repository::{Access, S3};
use serde::Deserialize;

const DEFAULTS: &str = include_str!("defaults.toml");

const WITHOUT_DEFAULT: &[&str] = &[
    "node.advertise",
    "tls.cert",
    "tls.key",
    "tls.cluster_cert",
    "tls.cluster_key",
    "tls.cluster_ca",
    "security.tokens_file",
    "security.peers_file",
    "aae.vnode",
    "backup.repository",
    "backup.key_file",
    "s3.endpoint",
    "s3.access_key_id",
    "s3.secret_access_key",
    "s3.credentials_file",
];

/// Where settings come from, in their order of precedence.
#[derive(Default)]
pub struct Sources {
    /// By the names of their settings, such as `node.name`.
    pub flags: BTreeMap<String, String>,
    pub variables: BTreeMap<String, String>,
    pub file: Option<PathBuf>,
}

/// A list, or its items joined by commas, which is all that a flag or variable can hold.
#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a list, or names joined by commas")]
enum List {
    Joined(String),
    Items(Vec<String>),
}

impl List {
    fn items(&self) -> Vec<&str> {
        let items: Vec<_> = match self {
            Self::Joined(text) => text.split(',').collect(),
            Self::Items(items) => items.iter().map(String::as_str).collect(),
        };
        items.into_iter().map(str::trim).filter(|item| !item.is_empty()).collect()
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub node: NodeSettings,
    pub cluster: ClusterSettings,
    pub gateway: GatewaySettings,
    #[serde(default)]
    pub tls: TlsSettings,
    pub security: SecuritySettings,
    pub storage: StorageSettings,
    pub aae: AaeSettings,
    pub repl: ReplSettings,
    pub backup: BackupSettings,
    pub s3: S3,
    pub audit: AuditSettings,
    pub log: LogSettings,
    pub testing: TestingSettings,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeSettings {
    pub name: Name,
    pub data_dir: PathBuf,
    roles: List,
    pub listen: String,
    pub cluster_listen: String,
    pub http_listen: String,
    pub advertise: Option<String>,
    pub zone: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterSettings {
    initial_members: List,
    pub ring_size: u16,
    #[serde(with = "humantime_serde")]
    pub max_clock_offset: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GatewaySettings {
    pub max_calls: u32,
    pub max_request_memory: ByteSize,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsSettings {
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub cluster_cert: Option<PathBuf>,
    pub cluster_key: Option<PathBuf>,
    pub cluster_ca: Option<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecuritySettings {
    pub tokens_file: Option<PathBuf>,
    pub peers_file: Option<PathBuf>,
    pub insecure: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StorageSettings {
    pub memory: ByteSize,
    pub reserve: ByteSize,
    pub log_max: ByteSize,
    pub if_restored: IfRestored,
    #[serde(with = "humantime_serde")]
    pub erase_within: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AaeSettings {
    pub enabled: bool,
    pub vnode: Option<Name>,
    #[serde(with = "humantime_serde")]
    pub exchange_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub rebuild_interval: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReplSettings {
    #[serde(with = "humantime_serde")]
    pub full_sync_interval: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackupSettings {
    repository: Option<String>,
    #[serde(with = "humantime_serde")]
    every: Duration,
    #[serde(with = "humantime_serde")]
    keep: Duration,
    key_file: Option<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuditSettings {
    #[serde(with = "humantime_serde")]
    pub retention: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogSettings {
    pub level: String,
    pub format: LogFormat,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TestingSettings {
    clock_offset: String,
    /// Whether the end of the process takes all that its stores have not fsynced.
    pub power_cuts: bool,
}

pub(crate) fn bad_input(message: impl Into<String>) -> anyhow::Error {
    kv_core::Reason::InvalidArgument.because(message).into()
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(bad_input(otherwise)) }
}

fn setting_names() -> Result<Vec<String>> {
    let defaults: BTreeMap<String, toml::Table> = toml::from_str(DEFAULTS)?;
    let mut names: Vec<_> = WITHOUT_DEFAULT.iter().map(ToString::to_string).collect();
    for (section, keys) in defaults {
        names.extend(keys.keys().map(|key| format!("{section}.{key}")));
    }
    Ok(names)
}

/// Other variables are ignored, so a slip in the underscores would silently leave a setting out.
fn check_variables(variables: impl Iterator<Item = String>) -> Result<()> {
    let letters = |name: &str| name.replace('_', "").to_uppercase();
    let spelt = |name: String| format!("EBB_{}", name.replace('.', "__").to_uppercase());
    let settings: BTreeMap<_, _> =
        setting_names()?.into_iter().map(spelt).map(|name| (letters(&name), name)).collect();
    for variable in variables {
        if let Some(setting) = settings.get(&letters(&variable)) {
            require(
                variable.eq_ignore_ascii_case(setting),
                &format!(
                    "the variable {variable} is no setting; write {setting}, with two underscores after the section"
                ),
            )?;
        }
    }
    Ok(())
}

impl Settings {
    pub fn load(sources: Sources) -> Result<Self> {
        check_variables(sources.variables.keys().cloned())?;
        let settings = Self::merge(sources)
            .map_err(|error| bad_input(format!("bad setting: {}", error.to_string().trim())))?;
        settings.validate().map(|()| settings)
    }

    fn merge(Sources { flags, variables, file }: Sources) -> Result<Self, config::ConfigError> {
        // Kubernetes adds variables such as EBB_PORT, which are not settings.
        let variables = variables.into_iter().filter(|(name, _)| name.contains("__"));
        let environment = Environment::with_prefix("EBB").prefix_separator("_").separator("__");
        let file = file.map(|path| File::from(path).format(FileFormat::Toml));
        let mut builder = Config::builder()
            .add_source(File::from_str(DEFAULTS, FileFormat::Toml))
            .add_source(Vec::from_iter(file))
            .add_source(environment.source(Some(variables.collect())));
        for (name, value) in flags {
            builder = builder.set_override(name, value)?;
        }
        builder.build()?.try_deserialize()
    }

    fn validate(&self) -> Result<()> {
        limits::check_member_name(&self.node.name)?;
        require(self.gateway.max_calls > 0, "gateway.max_calls must be at least 1")?;
        require(
            self.gateway.max_request_memory >= ByteSize::mib(1),
            "gateway.max_request_memory must be at least 1 MiB",
        )?;
        Ring::check_size(self.cluster.ring_size)?;
        self.clock_offset_micros()?;
        let (roles, members) = (self.roles()?, self.initial_members()?);
        self.node
            .advertise
            .iter()
            .chain(members.values())
            .try_for_each(|address| kv_rpc::endpoint(address).map(drop))?;
        let within = |span: Duration, least_millis, most: Duration| {
            (Duration::from_millis(least_millis)..=most).contains(&span)
        };
        require(
            within(self.cluster.max_clock_offset, 10, Duration::from_secs(10)),
            "cluster.max_clock_offset must be from 10ms to 10s",
        )?;
        require(
            within(self.aae.exchange_interval, 100, limits::TTL_MAX),
            "aae.exchange_interval must be from 100ms to 100 years",
        )?;
        require(
            within(self.aae.rebuild_interval, 1000, limits::TTL_MAX),
            "aae.rebuild_interval must be from 1s to 100 years",
        )?;
        require(
            self.storage.memory >= ByteSize::mib(16),
            "storage.memory must be at least 16 MiB",
        )?;
        require(
            within(self.repl.full_sync_interval, 100, limits::TTL_MAX),
            "repl.full_sync_interval must be from 100ms to 100 years",
        )?;
        require(
            within(self.audit.retention, 10_000, limits::TTL_MAX),
            "audit.retention must be from 10s to 100 years",
        )?;
        require(
            (Deadline::LEAST..=limits::TTL_MAX).contains(&self.storage.erase_within),
            "storage.erase_within must be from 10s to 100 years",
        )?;
        require(
            self.backup.every.is_zero() || within(self.backup.every, 1000, limits::TTL_MAX),
            "backup.every must be from 1s to 100 years, or 0s for no schedule",
        )?;
        require(
            within(self.backup.keep, 1000, limits::TTL_MAX),
            "backup.keep must be from 1s to 100 years",
        )?;
        self.backup_schedule()?;
        require(!roles.is_empty(), "node.roles names no service to run")?;
        let stands_alone = roles.contains(&Role::Control) && roles.contains(&Role::Vnode);
        require(
            stands_alone || !members.is_empty(),
            "without the control and vnode roles, a node needs --initial-members",
        )?;
        let has_vnode = roles.contains(&Role::Vnode) || self.aae.vnode.is_some();
        require(
            has_vnode || !roles.contains(&Role::Aae),
            "the aae role needs the vnode role, or --vnode to name its storage member",
        )
    }

    pub fn backup_schedule(&self) -> Result<Option<Schedule>> {
        let BackupSettings { repository, every, keep, .. } = &self.backup;
        let Some(repository) = repository.as_ref().filter(|it| !it.is_empty()) else {
            return Ok(None);
        };
        let repository =
            repository.parse().map_err(|error| bad_input(format!("backup.repository: {error}")))?;
        Ok(Some(Schedule { repository, every: *every, keep: *keep }))
    }

    /// The way to real repositories.
    pub fn storage(&self) -> Access {
        Access::new(self.backup.key_file.clone(), self.s3.clone())
    }

    pub fn roles(&self) -> Result<BTreeSet<Role>> {
        let role = |name: &str| {
            let known = Role::ALL.map(Role::name).join(", ");
            let found = Role::ALL.into_iter().find(|role| role.name().eq_ignore_ascii_case(name));
            found.ok_or_else(|| bad_input(format!("{name:?} is no role; the roles are {known}")))
        };
        let mut roles =
            self.node.roles.items().into_iter().map(role).collect::<Result<BTreeSet<_>>>()?;
        roles.retain(|role| *role != Role::Aae || self.aae.enabled);
        Ok(roles)
    }

    pub fn initial_members(&self) -> Result<BTreeMap<Name, String>> {
        let mut members = BTreeMap::new();
        for item in self.cluster.initial_members.items() {
            let malformed = || {
                bad_input(format!("the initial member {item:?} is not of the form NAME=HOST:PORT"))
            };
            let (name, address) = item.split_once('=').ok_or_else(malformed)?;
            limits::check_name("an initial member's name", name)?;
            let is_new = !members.values().any(|known| *known == address)
                && members.insert(name.into(), address.to_owned()).is_none();
            require(is_new, "the initial members must differ in name and in address")?;
        }
        Ok(members)
    }

    pub fn clock_offset_micros(&self) -> Result<i64> {
        let text = self.testing.clock_offset.trim();
        let span =
            humantime::parse_duration(text.trim_start_matches(['+', '-'])).map_err(|error| {
                bad_input(format!("testing.clock_offset is no duration such as -2h: {error}"))
            })?;
        Ok(kv_core::base::stamp::micros(span) * if text.starts_with('-') { -1 } else { 1 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_is_refused_with_other_underscores() {
        let defaults: Settings = toml::from_str(DEFAULTS).unwrap();
        assert_eq!(format!("{defaults:?}").matches(": None").count(), WITHOUT_DEFAULT.len());
        let check = |name: String| check_variables([name.to_uppercase()].into_iter());
        for name in setting_names().unwrap() {
            assert!(check(format!("EBB_{}", name.replace('.', "__"))).is_ok(), "{name}");
            for (prefix, dot) in [("EBB_", "_"), ("EBB__", "__"), ("EBB_", "___"), ("EBB", "")] {
                assert!(check(format!("{prefix}{}", name.replace('.', dot))).is_err(), "{name}");
            }
        }
        assert!(check("EBB_PORT".to_owned()).is_ok());
    }
}
