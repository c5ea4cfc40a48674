//! Puts the steps that wait at the same moment into shared script calls.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{Arg, Cmd, ServerErrorKind, Value, cluster_routing::Slot};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use crate::{
    Error, ErrorKind, Script,
    link::{Link, Request, decode},
};

/// Small enough that the server works on one call while this process reads the last one's reply,
/// and that no call holds the server for long.
const MAX_STEPS: usize = 64;
const MAX_BYTES: usize = 64 * 1024;
/// `EVALSHA`, the hash and the number of keys.
pub(crate) const HEADER: usize = 3;

pub(crate) struct Waiting {
    pub script: &'static Script,
    /// The call that would run this step alone.
    pub command: Cmd,
    pub replicas: usize,
    pub reply: oneshot::Sender<Result<Value, Error>>,
    /// Bounds the queue: the step counts as waiting until it leaves, even if its caller has gone.
    pub _place: OwnedSemaphorePermit,
}

impl Waiting {
    fn words(&self) -> impl Iterator<Item = &[u8]> {
        words(&self.command).skip(HEADER)
    }
}

fn words(command: &Cmd) -> impl Iterator<Item = &[u8]> {
    command.args_iter().map(|word| if let Arg::Simple(bytes) = word { bytes } else { &[] })
}

#[derive(Default)]
struct Batch {
    steps: Vec<Waiting>,
    bytes: usize,
}

/// A connection and the task that feeds it.
pub(crate) struct Lane {
    pub link: Arc<Link>,
    pub cluster: bool,
    /// How long to wait for replicas, on the lane that does.
    pub replica_wait: Option<Duration>,
}

impl Lane {
    /// Serves the returned queue until it is dropped.
    pub fn spawn(self) -> mpsc::UnboundedSender<Waiting> {
        let (sender, mut queue) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            // A WAIT holds up whatever follows it on its connection, so steps that gather here
            // meanwhile lose nothing and share the next one. A Cluster has a connection to each
            // node, and one node's replicas must not hold up the others.
            let one_round_at_a_time = self.replica_wait.is_some() && !self.cluster;
            let mut calls = FuturesUnordered::new();
            let mut steps = Vec::new();
            loop {
                let open = calls.is_empty() || !one_round_at_a_time;
                tokio::select! {
                    biased;
                    Some(()) = calls.next() => {}
                    first = queue.recv(), if open => {
                        let Some(first) = first else { break };
                        steps.push(first);
                        // Lets the tasks that are ready to run add their steps. No timer is
                        // involved, so an idle runtime comes straight back.
                        tokio::task::yield_now().await;
                        steps.extend(std::iter::from_fn(|| queue.try_recv().ok()));
                        calls.extend(self.group(&mut steps).into_iter().map(|batch| self.run(batch)));
                    }
                }
            }
        });
        sender
    }

    fn group(&self, steps: &mut Vec<Waiting>) -> Vec<Batch> {
        let mut batches = Vec::<Batch>::new();
        let mut filling = HashMap::new();
        for step in steps.drain(..).filter(|step| !step.reply.is_closed()) {
            // Every key's slot, so that a step whose keys disagree is refused alone.
            let slots: Vec<_> = match self.cluster {
                true => step.words().take(step.script.keys).map(Slot::for_key).collect(),
                false => Vec::new(),
            };
            let script = std::ptr::from_ref(step.script).addr();
            let shape = (script, step.command.args_iter().len(), step.replicas, slots);
            let bytes: usize = step.words().map(<[u8]>::len).sum();
            let index = filling.entry(shape).or_insert(usize::MAX);
            let has_room =
                |batch: &Batch| batch.steps.len() < MAX_STEPS && batch.bytes + bytes <= MAX_BYTES;
            if !batches.get(*index).is_some_and(has_room) {
                *index = batches.len();
                batches.push(Batch::default());
            }
            batches[*index].bytes += bytes;
            batches[*index].steps.push(step);
        }
        batches
    }

    async fn run(&self, Batch { steps, bytes }: Batch) {
        let Some(&Waiting { script, replicas, ref command, .. }) = steps.first() else { return };
        let wait = self.replica_wait.map(|limit| (replicas, limit));
        let merged;
        let command = if steps.len() == 1 && wait.is_none() {
            command
        } else {
            let mut all = Cmd::with_capacity(command.args_iter().len() * steps.len(), bytes + 64);
            all.arg("EVALSHA").arg(&script.program(wait.is_some()).hash);
            all.arg(script.keys * steps.len());
            let keys = steps.iter().flat_map(|step| step.words().take(script.keys));
            let args = steps.iter().flat_map(|step| step.words().skip(script.keys));
            keys.chain(args).for_each(|word| _ = all.arg(word));
            merged = all;
            &merged
        };
        let mut replies = evaluate(&self.link, script, command, wait).await.map(Vec::into_iter);
        for step in steps {
            let reply = match &mut replies {
                Ok(replies) => replies.next().ok_or_else(Error::unexpected_reply),
                Err(error) => Err(error.clone()),
            };
            let _ = step.reply.send(reply);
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
    let Value::Array(replies) = Box::pin(link.call(Request::Together(&both))).await? else {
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
