//! Puts the steps that wait at the same moment into shared script calls.

use std::{collections::VecDeque, future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{Arg, Cmd, RedisWrite, ServerErrorKind, Value, cluster_routing::Slot};
use tokio::sync::{mpsc, oneshot};

use crate::{
    Error, ErrorKind, Script,
    link::{Link, Request, decode},
    pending::PendingCall,
};

/// Small enough that the server works on one call while this process reads the last one's reply,
/// and that no call holds the server for long.
const MAX_STEPS: usize = 64;
const MAX_BYTES: usize = 64 * 1024;
/// `EVALSHA`, the hash and the number of keys.
pub(crate) const HEADER: usize = 3;

pub(crate) struct Waiting {
    /// `None` for a plain command.
    pub script: Option<&'static Script>,
    /// The call that would run this step alone.
    pub command: Cmd,
    pub replicas: usize,
    pub reply: oneshot::Sender<Result<Value, Error>>,
    /// Bounds the queue: the step counts as waiting until it leaves, even if its caller has gone.
    pub pending: PendingCall,
}

impl Waiting {
    fn words(&self) -> impl Iterator<Item = &[u8]> {
        words(&self.command).skip(HEADER)
    }
}

pub(crate) fn words(command: &Cmd) -> impl Iterator<Item = &[u8]> {
    command.args_iter().map(|word| if let Arg::Simple(bytes) = word { bytes } else { &[] })
}

#[derive(Default)]
struct Batch {
    steps: Vec<Waiting>,
    bytes: usize,
}

/// A connection and the task that feeds it.
pub(crate) struct Batcher {
    pub link: Arc<Link>,
    pub cluster: bool,
    /// How long to wait for replicas, on the batcher that does.
    pub replica_wait: Option<Duration>,
}

impl Batcher {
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
            let mut answered = VecDeque::<Answered>::new();
            loop {
                // Starts the new calls, and collects those that have ended.
                while let Poll::Ready(Some(call)) =
                    poll_fn(|cx| Poll::Ready(calls.poll_next_unpin(cx))).await
                {
                    answered.push_back(call);
                }
                let open = calls.is_empty() || !one_round_at_a_time;
                // Callers are woken a batch at a time. Their next steps then keep the server busy
                // while this process attends to the rest, instead of each waiting for the other.
                let mut woken = 0;
                while woken < MAX_STEPS / 2
                    && let Some(call) = answered.pop_front()
                {
                    woken += call.wake_callers();
                }
                if answered.is_empty() {
                    tokio::select! {
                        biased;
                        first = queue.recv(), if open => match first {
                            Some(first) => steps.push(first),
                            None => return,
                        },
                        Some(call) = calls.next() => {
                            answered.push_back(call);
                            continue;
                        }
                    }
                }
                // Lets the tasks that are ready to run add their steps. No timer is involved, so an
                // idle runtime comes straight back.
                tokio::task::yield_now().await;
                if open {
                    steps.extend(std::iter::from_fn(|| queue.try_recv().ok()));
                    calls.extend(self.group(&mut steps).into_iter().map(|batch| self.run(batch)));
                }
            }
        });
        sender
    }

    fn group(&self, steps: &mut Vec<Waiting>) -> Vec<Batch> {
        let mut batches = Vec::<Batch>::new();
        let mut filling = ahash::HashMap::<_, usize>::default();
        for step in steps.drain(..).filter(|step| !step.reply.is_closed()) {
            // Every key's slot, so that a step whose keys disagree is refused alone.
            let slots: Vec<_> = match self.cluster {
                true => step
                    .words()
                    .take(step.script.map_or(0, |script| script.keys))
                    .map(Slot::for_key)
                    .collect(),
                false => Vec::new(),
            };
            let script = step.script.map(|script| std::ptr::from_ref(script).addr());
            let shape = (script, step.command.args_iter().len(), step.replicas, slots);
            let bytes: usize = words(&step.command).map(<[u8]>::len).sum();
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

    async fn run(&self, Batch { mut steps, bytes }: Batch) -> Answered {
        let replies = match steps.first().and_then(|step| step.script) {
            Some(script) => self.run_script(script, &steps, bytes).await,
            None => self.run_plain(&mut steps).await,
        };
        Answered { steps, replies }
    }

    async fn run_script(
        &self,
        script: &Script,
        steps: &[Waiting],
        bytes: usize,
    ) -> Result<Vec<Value>, Error> {
        let wait = self.replica_wait.map(|limit| (steps[0].replicas, limit));
        if let ([only], None) = (steps, wait) {
            return evaluate(&self.link, script, &only.command, None).await;
        }
        let mut all =
            Cmd::with_capacity(steps[0].command.args_iter().len() * steps.len(), bytes + 64);
        all.arg("EVALSHA").arg(&script.program(wait.is_some()).hash).arg(script.keys * steps.len());
        let keys = steps.iter().flat_map(|step| step.words().take(script.keys));
        let args = steps.iter().flat_map(|step| step.words().skip(script.keys));
        keys.chain(args).for_each(|word| all.write_arg(word));
        evaluate(&self.link, script, &all, wait).await
    }

    /// Plain commands share a write, a timer and a wake-up.
    async fn run_plain(&self, steps: &mut [Waiting]) -> Result<Vec<Value>, Error> {
        let mut all = redis::Pipeline::with_capacity(steps.len());
        steps.iter_mut().for_each(|step| _ = all.add_command(std::mem::take(&mut step.command)));
        let replies = self.link.call(Request::Together(&all)).await?;
        replies.into_sequence().map_err(|_| Error::unexpected_reply())
    }
}

struct Answered {
    steps: Vec<Waiting>,
    replies: Result<Vec<Value>, Error>,
}

impl Answered {
    fn wake_callers(self) -> usize {
        let (count, mut replies) = (self.steps.len(), self.replies.map(Vec::into_iter));
        for Waiting { reply, pending, .. } in self.steps {
            // First, so that the caller's next step does not take this one for company.
            drop(pending);
            let _ = reply.send(match &mut replies {
                Ok(replies) => replies.next().ok_or_else(Error::unexpected_reply),
                Err(error) => Err(error.clone()),
            });
        }
        count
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
