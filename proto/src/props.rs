//! Properties.

use std::collections::BTreeMap;

use kv_core::base::quorum::Quorum;
use kv_core::policy::props::{DeleteMode, Props, Source, TtlFrom};
use kv_core::{Error, Reason, Result, Rules};

use crate::time::{duration, from_duration};
use crate::v1;

impl TryFrom<v1::Props> for Props {
    type Error = Error;

    fn try_from(props: v1::Props) -> Result<Self> {
        let quorum = |name, text: Option<String>| text.map(|t| Quorum::parse(name, &t)).transpose();
        let delete_mode =
            |number| match v1::DeleteMode::try_from(number) {
                Ok(v1::DeleteMode::Keep) => Ok(DeleteMode::Keep),
                Ok(v1::DeleteMode::Immediate) => Ok(DeleteMode::Immediate),
                Ok(v1::DeleteMode::Delayed) => Ok(DeleteMode::Delayed),
                _ => Err(Reason::InvalidProperty
                    .because("delete_mode must be keep, immediate or delayed")),
            };
        let ttl_from = |number| match v1::TtlFrom::try_from(number) {
            Ok(v1::TtlFrom::LastWrite) => Ok(TtlFrom::LastWrite),
            Ok(v1::TtlFrom::FirstWrite) => Ok(TtlFrom::FirstWrite),
            _ => Err(Reason::InvalidProperty.because("ttl_from must be last_write or first_write")),
        };
        Ok(Self {
            n_val: props.n_val,
            r: quorum("r", props.r)?,
            w: quorum("w", props.w)?,
            pr: quorum("pr", props.pr)?,
            pw: quorum("pw", props.pw)?,
            notfound_ok: props.notfound_ok,
            sloppy_quorum: props.sloppy_quorum,
            sync: props.sync,
            allow_mult: props.allow_mult,
            last_write_wins: props.last_write_wins,
            sweeper_object_ttl: duration("sweeper_object_ttl", props.sweeper_object_ttl)?,
            backend_object_ttl: duration("backend_object_ttl", props.backend_object_ttl)?,
            aae_tree_exclude: props.aae_tree_exclude,
            delete_mode: props.delete_mode.map(delete_mode).transpose()?,
            delete_delay: duration("delete_delay", props.delete_delay)?,
            sweeper_tomb_ttl: duration("sweeper_tomb_ttl", props.sweeper_tomb_ttl)?,
            undo_window: duration("undo_window", props.undo_window)?,
            ttl_from: props.ttl_from.map(ttl_from).transpose()?,
        })
    }
}

impl From<&Props> for v1::Props {
    fn from(props: &Props) -> Self {
        let quorum = |quorum: Option<Quorum>| quorum.map(|quorum| quorum.to_string());
        let delete_mode = |mode| match mode {
            DeleteMode::Keep => v1::DeleteMode::Keep.into(),
            DeleteMode::Immediate => v1::DeleteMode::Immediate.into(),
            DeleteMode::Delayed => v1::DeleteMode::Delayed.into(),
        };
        Self {
            n_val: props.n_val,
            r: quorum(props.r),
            w: quorum(props.w),
            pr: quorum(props.pr),
            pw: quorum(props.pw),
            notfound_ok: props.notfound_ok,
            sloppy_quorum: props.sloppy_quorum,
            sync: props.sync,
            allow_mult: props.allow_mult,
            last_write_wins: props.last_write_wins,
            sweeper_object_ttl: props.sweeper_object_ttl.map(from_duration),
            backend_object_ttl: props.backend_object_ttl.map(from_duration),
            aae_tree_exclude: props.aae_tree_exclude,
            delete_mode: props.delete_mode.map(delete_mode),
            delete_delay: props.delete_delay.map(from_duration),
            sweeper_tomb_ttl: props.sweeper_tomb_ttl.map(from_duration),
            undo_window: props.undo_window.map(from_duration),
            ttl_from: props.ttl_from.map(|from| match from {
                TtlFrom::LastWrite => v1::TtlFrom::LastWrite.into(),
                TtlFrom::FirstWrite => v1::TtlFrom::FirstWrite.into(),
            }),
        }
    }
}

impl From<&Rules> for v1::Props {
    fn from(rules: &Rules) -> Self {
        Self::from(&Props::from(&rules.props))
    }
}

/// The `sources` field of a response.
pub fn sources(rules: &Rules) -> BTreeMap<String, i32> {
    let public = |source: &Source| match source {
        Source::BuiltIn => v1::PropSource::BuiltIn,
        Source::Type => v1::PropSource::Type,
        Source::Bucket => v1::PropSource::Bucket,
        Source::Implied => v1::PropSource::Implied,
    };
    rules.sources.iter().map(|(&name, source)| (name.to_owned(), public(source).into())).collect()
}

impl v1::UpdateBucketRequest {
    /// An update of a bucket is an update of a type, and the bucket's name.
    pub fn split(self) -> (v1::UpdateTypeRequest, String) {
        let Self {
            bucket_type,
            props,
            allow_short_ttl,
            reset,
            validate_only,
            confirm_expiry,
            request_id,
            reason,
            no_undo,
            bucket,
        } = self;
        (
            v1::UpdateTypeRequest {
                bucket_type,
                props,
                allow_short_ttl,
                reset,
                validate_only,
                confirm_expiry,
                request_id,
                reason,
                no_undo,
            },
            bucket,
        )
    }

    pub fn joined(update: v1::UpdateTypeRequest, bucket: String) -> Self {
        let v1::UpdateTypeRequest {
            bucket_type,
            props,
            allow_short_ttl,
            reset,
            validate_only,
            confirm_expiry,
            request_id,
            reason,
            no_undo,
        } = update;
        Self {
            bucket_type,
            props,
            allow_short_ttl,
            reset,
            validate_only,
            confirm_expiry,
            request_id,
            reason,
            no_undo,
            bucket,
        }
    }
}

impl From<v1::UpdateTypeResponse> for v1::UpdateBucketResponse {
    fn from(
        v1::UpdateTypeResponse {
            props,
            sources,
            would_expire,
            job_id,
            reaches,
            undo_until,
            not_kept,
            held,
        }: v1::UpdateTypeResponse,
    ) -> Self {
        Self { props, sources, would_expire, job_id, reaches, undo_until, not_kept, held }
    }
}
