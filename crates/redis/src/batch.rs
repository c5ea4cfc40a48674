//! Puts the steps that wait at the same moment into shared script calls.

use std::{collections::VecDeque, future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use redis::{Cmd, RedisWrite, Value, cluster_routing::Slot};
use tokio::sync::{mpsc, oneshot};

use crate::{
    Error, Script,
    connection::Layout,
    evaluate::{evaluate, evaluate_one},
    link::{Link, Request},
    pending::PendingCall,
    wire::words,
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
    /// `None` if nobody ever waited for it.
    pub reply: Option<oneshot::Sender<Result<Value, Error>>>,
    /// Bounds the queue: the step counts as waiting until it leaves, even if its caller has gone.
    pub pending: PendingCall,
}

impl Waiting {
    fn words(&self) -> impl Iterator<Item = &[u8]> {
        words(&self.command).skip(HEADER)
    }
}

#[derive(Default)]
struct Batch {
    steps: Vec<Waiting>,
    bytes: usize,
}

/// A connection and the task that feeds it.
pub(crate) struct Batcher {
    pub link: Arc<Link>,
    pub layout: Arc<Layout>,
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
            let one_round_at_a_time = || self.replica_wait.is_some() && !self.layout.is_sharded();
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
                let open = calls.is_empty() || !one_round_at_a_time();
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
        for step in
            steps.drain(..).filter(|step| step.reply.as_ref().is_none_or(|it| !it.is_closed()))
        {
            // Every key's slot, so that a step whose keys disagree is refused alone.
            let slots: Vec<_> = match self.layout.is_sharded() {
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
            None => self.run_plain(&mut steps).await.map(all_ok),
        };
        Answered { steps, replies }
    }

    async fn run_script(&self, script: &Script, steps: &[Waiting], bytes: usize) -> Replies {
        let wait = self.replica_wait.map(|limit| (steps[0].replicas, limit));
        if steps.len() > 1 {
            match evaluate(
                &self.link,
                script,
                &shared_call(script, steps, bytes, wait.is_some()),
                wait,
            )
            .await
            {
                Err(error) if error.is_cross_slot() => self.layout.heard_cross_slot(),
                // Each step's own keys may well be on one node.
                Err(error) if error.is_slot_moving() => {}
                replies => return replies.map(all_ok),
            }
        }
        let alone = async |step| {
            let call = shared_call(script, std::slice::from_ref(step), 0, wait.is_some());
            evaluate_one(&self.link, &self.layout, script, &call, wait).await
        };
        Ok(join_all(steps.iter().map(alone)).await)
    }

    /// Plain commands share a write, a timer and a wake-up.
    async fn run_plain(&self, steps: &mut [Waiting]) -> Result<Vec<Value>, Error> {
        let mut all = redis::Pipeline::with_capacity(steps.len());
        steps.iter_mut().for_each(|step| _ = all.add_command(std::mem::take(&mut step.command)));
        let replies = self.link.call(Request::Together(&all)).await?;
        replies.into_sequence().map_err(|_| Error::unexpected_reply())
    }
}

/// The script call that runs all of `steps`, which take about `bytes`.
fn shared_call(script: &Script, steps: &[Waiting], bytes: usize, replicated: bool) -> Cmd {
    let mut all = Cmd::with_capacity(steps[0].command.args_iter().len() * steps.len(), bytes + 64);
    all.arg("EVALSHA").arg(&script.program(replicated).hash).arg(script.keys * steps.len());
    let keys = steps.iter().flat_map(|step| step.words().take(script.keys));
    let args = steps.iter().flat_map(|step| step.words().skip(script.keys));
    keys.chain(args).for_each(|word| all.write_arg(word));
    all
}

/// Each step's reply, or the error of them all.
type Replies = Result<Vec<Result<Value, Error>>, Error>;

fn all_ok(replies: Vec<Value>) -> Vec<Result<Value, Error>> {
    replies.into_iter().map(Ok).collect()
}

struct Answered {
    steps: Vec<Waiting>,
    replies: Replies,
}

impl Answered {
    fn wake_callers(self) -> usize {
        let (count, mut replies) = (self.steps.len(), self.replies.map(Vec::into_iter));
        for Waiting { reply, pending, .. } in self.steps {
            // First, so that the caller's next step does not take this one for company.
            drop(pending);
            let answer = match &mut replies {
                Ok(replies) => replies.next().unwrap_or_else(|| Err(Error::unexpected_reply())),
                Err(error) => Err(error.clone()),
            };
            if let Some(reply) = reply {
                let _ = reply.send(answer);
            }
        }
        count
    }
}
