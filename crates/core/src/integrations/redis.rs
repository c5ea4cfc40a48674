//! What a `redis::RedisError` means.

use std::error::Error as _;

use redis::{ErrorKind, RedisError, ServerError};

use crate::{
    Class, Classify, Failure, Kind,
    causes::{io_causes, io_kind},
};

/// The codes with which a server turns a command away for now.
const NOT_NOW: [&str; 11] = [
    "ASK",
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "MOVED",
    "NOREPLICAS",
    "OOM",
    "READONLY",
    "TRYAGAIN",
];
/// The codes with which it does so for good. Any other may be a script's own, or come from the
/// middle of a transaction, which Redis does not roll back.
const NOT_EVER: [&str; 5] = ["CROSSSLOT", "NOAUTH", "NOPERM", "NOSCRIPT", "WRONGPASS"];

impl Classify for RedisError {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        use ErrorKind::*;
        match self.kind() {
            Server(_) | Extension => of_reply(self),
            Io if self.is_connection_refusal() => Class::Transient.into(),
            Io if io_causes(self).any(|io| io.class() == Class::Transient) => {
                Class::Transient.into()
            }
            Io | ClusterConnectionNotFound => Class::Uncertain.into(),
            MasterNameNotFoundBySentinel | NoValidReplicasFoundBySentinel => {
                Class::Transient.into()
            }
            AuthenticationFailed | RESP3NotSupported => Class::Permanent.into(),
            InvalidClientConfig | EmptySentinelList => Failure::from(Class::Permanent).local(),
            // The command ran, and the program cannot read its reply.
            UnexpectedReturnType => Failure::from(Class::Broken).local(),
            _ => Class::Broken.into(),
        }
    }

    fn kind(&self) -> Option<Kind> {
        let code = NOT_NOW.iter().chain(&NOT_EVER).find(|code| self.code() == Some(code));
        code.map(|code| Kind::Named(code)).or_else(|| io_kind(self))
    }
}

fn of_reply(error: &RedisError) -> Failure {
    let replies = error.clone().into_server_errors().unwrap_or_default();
    let first_in_pipeline = || Some(replies.first()?.1.code());
    let code = error.code().or_else(first_in_pipeline).unwrap_or_default();
    // The other commands of a pipeline or a script may have run.
    let stood_alone = error.source().is_some_and(|cause| cause.is::<ServerError>())
        && !error.detail().is_some_and(|detail| detail.contains("@user_"));
    let is_for_now = NOT_NOW.contains(&code);
    let was_turned_away =
        code == "EXECABORT" || (stood_alone && (is_for_now || NOT_EVER.contains(&code)));
    match (is_for_now, was_turned_away) {
        (true, true) => Class::Transient.into(),
        (true, false) => Class::Uncertain.into(),
        (false, _) => Failure::from(Class::Permanent).in_doubt(!was_turned_away),
    }
}
