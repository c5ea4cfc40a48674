//! One run of a script, from its arguments to its reply.

use std::fmt;

use redis::{Cmd, FromRedisValue, ToRedisArgs, Value};
use tokio::sync::oneshot;

use crate::{
    Error, Redis, Script,
    batch::{self, Waiting},
    evaluate::evaluate_one,
    pending::PendingCall,
    wire::{Answer, decode, receive},
};

impl Redis {
    /// Begins one run of `script`. Add its keys, then its arguments, with [`Step::arg`].
    pub fn step(&self, script: &'static Script) -> Step<'_> {
        let mut command = Cmd::with_capacity(12, 256);
        command.arg("EVALSHA").arg(&script.program(false).hash).arg(script.keys);
        Step { redis: self, script, command, replicas: 0 }
    }
}

/// One atomic run of a [`Script`], made by [`Redis::step`].
#[must_use = "a step does nothing until it is run"]
pub struct Step<'a> {
    redis: &'a Redis,
    script: &'static Script,
    command: Cmd,
    replicas: usize,
}

impl Step<'_> {
    /// Adds the next key or, after the script's number of keys, the next argument.
    pub fn arg(mut self, value: impl ToRedisArgs) -> Self {
        self.command.arg(value);
        self
    }

    /// Succeeds only once this many replicas have everything that the step wrote or saw. They get
    /// half of the handle's timeout; then the step fails with [`NotReplicated`](crate::ErrorKind::NotReplicated), though
    /// it ran. Such steps use a second connection, so others never wait behind them. Zero turns
    /// the wait off.
    pub fn wait_for_replicas(mut self, replicas: usize) -> Self {
        self.replicas = replicas;
        self
    }

    /// Runs the step and decodes its reply.
    ///
    /// # Cancel safety
    /// A dropped step may or may not run. Steps that overlap in time run in any order.
    pub async fn run<T: FromRedisValue>(self) -> Result<T, Error> {
        let pending = self.admit()?;
        let inner = &*self.redis.0;
        if !pending.alone || self.replicas > 0 {
            return receive(self.enqueue(pending)).await;
        }
        // Boxed to keep the future small for the many callers that queue.
        decode(
            Box::pin(evaluate_one(&inner.link, &inner.layout, self.script, &self.command, None))
                .await?,
        )
    }

    /// Sends the step with the next batch, and does not wait to hear whether it ran.
    pub fn send_and_forget(self) {
        if let Ok(pending) = self.admit() {
            self.enqueue_with(None, pending);
        }
    }

    /// Runs the steps in one trip to each server, and gives their replies in order. Each is atomic
    /// by itself, and succeeds or fails by itself.
    pub async fn run_all<T: FromRedisValue>(steps: Vec<Self>) -> Vec<Result<T, Error>> {
        let queued: Vec<_> = steps
            .into_iter()
            .map(|step| step.admit().map(|pending| step.enqueue(pending)))
            .collect();
        let mut replies = Vec::with_capacity(queued.len());
        for answer in queued {
            replies.push(async { receive(answer?).await }.await);
        }
        replies
    }

    fn admit(&self) -> Result<PendingCall, Error> {
        let keys = self.script.keys;
        if keys == 0 || self.command.args_iter().len() < batch::HEADER + keys {
            return Err(Error::config("a step needs a key, and as many keys as its script states"));
        }
        if self.replicas > 0 && self.redis.0.topology.is_none() {
            return Err(Error::config("waiting for replicas needs a handle made from a URL"));
        }
        // A call that travels alone needs no queue, but does need the watch on the Sentinels.
        drop(self.redis.queues());
        let key = crate::wire::words(&self.command).nth(batch::HEADER);
        self.redis.0.pending_calls.take(key.filter(|_| self.redis.is_sharded()))
    }

    fn enqueue(self, pending: PendingCall) -> Answer {
        let (reply, answer) = oneshot::channel();
        self.enqueue_with(Some(reply), pending);
        answer
    }

    fn enqueue_with(
        self,
        reply: Option<oneshot::Sender<Result<Value, Error>>>,
        pending: PendingCall,
    ) {
        let Self { redis, script, command, replicas } = self;
        let queues = redis.queues();
        let queue = if replicas == 0 { &queues.plain } else { &queues.replicated };
        let _ = queue.send(Waiting { script: Some(script), command, replicas, reply, pending });
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("replicas", &self.replicas).finish_non_exhaustive()
    }
}
