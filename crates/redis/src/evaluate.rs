//! One script call: loading the script, waiting for replicas, and waiting out a slot's move.

use std::{sync::Arc, time::Duration};

use redis::{Cmd, ServerErrorKind, Value};
use staunch_store::wait::Pauses;

use crate::{
    Error, ErrorKind, Script,
    connection::Layout,
    link::{Link, Request},
    wire::{decode, words},
};

/// As [`evaluate`], for a call of one step.
pub(crate) async fn evaluate_one(
    link: &Arc<Link>,
    layout: &Layout,
    script: &Script,
    by_hash: &Cmd,
    wait: Option<(usize, Duration)>,
) -> Result<Value, Error> {
    let mut pauses = None;
    loop {
        let error = match evaluate(link, script, by_hash, wait).await {
            Ok(replies) => return replies.into_iter().next().ok_or_else(Error::unexpected_reply),
            Err(error) => error,
        };
        if error.is_cross_slot() {
            layout.heard_cross_slot();
        }
        let first =
            || Pauses::new(Duration::from_millis(5), Duration::from_millis(200), link.timeout);
        let waits = error.is_slot_moving() && script.waits_for_moves;
        if !waits || pauses.get_or_insert_with(first).pause().await != Ok(true) {
            return Err(error);
        }
    }
}

/// Makes one script call, optionally followed by a wait for replicas, and gives each step's reply.
pub(crate) async fn evaluate(
    link: &Arc<Link>,
    script: &Script,
    by_hash: &Cmd,
    wait: Option<(usize, Duration)>,
) -> Result<Vec<Value>, Error> {
    let mut reply = send(link, by_hash, wait).await?;
    if matches!(&reply, Value::ServerError(error) if error.kind() == Some(ServerErrorKind::NoScript))
    {
        // Unlike SCRIPT LOAD, this reaches exactly the node that lacks the script, and cannot lose
        // a race with another flush.
        let mut by_source = redis::cmd("EVAL");
        by_source.arg(&script.program(wait.is_some()).source);
        words(by_hash).skip(2).for_each(|word| _ = by_source.arg(word));
        reply = Box::pin(send(link, &by_source, wait)).await?;
    }
    match reply {
        Value::Array(replies) => Ok(replies),
        other => decode::<Value>(other).and(Err(Error::unexpected_reply())),
    }
}

async fn send(
    link: &Arc<Link>,
    call: &Cmd,
    wait: Option<(usize, Duration)>,
) -> Result<Value, Error> {
    let Some((wanted, limit)) = wait else { return link.call(Request::One(call)).await };
    let mut both = redis::pipe();
    both.add_command(call.clone()).cmd("WAIT").arg(wanted).arg(limit.as_millis() as u64);
    let Value::Array(replies) = Box::pin(link.call(Request::AndWait(&both))).await? else {
        return Err(Error::unexpected_reply());
    };
    let [reply, acknowledged] = replies.try_into().map_err(|_| Error::unexpected_reply())?;
    if matches!(reply, Value::ServerError(_)) {
        return Ok(reply);
    }
    match decode::<usize>(acknowledged)? {
        got if got >= wanted => Ok(reply),
        got => Err(Error::new(
            ErrorKind::NotReplicated,
            format_args!("{got} of {wanted} Redis replicas acknowledged a write within {limit:?}"),
        )),
    }
}
