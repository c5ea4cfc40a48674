use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use redis::{Cmd, FromRedisValue, ToRedisArgs, Value, aio::ConnectionLike};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot, watch},
};

use crate::{
    Builder, Error, ErrorKind, Script,
    batch::{self, Batcher, Waiting},
    connection::Connection,
    link::{Link, Request, decode},
    pending::{PendingCall, PendingCalls},
    topology::Topology,
};

/// How often the Sentinels are asked who the primary is.
const SENTINEL_POLL: Duration = Duration::from_millis(250);

/// A handle to one Redis or Valkey deployment. Clones share its connections.
///
/// Its tasks end when the last clone is dropped. If their runtime stops, the next call starts them
/// again on its own.
#[derive(Clone)]
pub struct Redis(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub topology: Option<Arc<Topology>>,
    pub link: Arc<Link>,
    pub timeout: Duration,
    /// Changes each time that the Sentinels name another primary.
    pub failovers: watch::Sender<()>,
    cluster: bool,
    pending_calls: Arc<PendingCalls>,
    /// The connection of the steps that wait for replicas.
    replicated_link: Arc<Link>,
    queues: RwLock<Option<Queues>>,
}

/// The ways in to the tasks that put steps in batches.
struct Queues {
    plain: mpsc::UnboundedSender<Waiting>,
    replicated: mpsc::UnboundedSender<Waiting>,
}

impl Redis {
    /// Connects with the default settings.
    ///
    /// | Deployment | URL |
    /// |---|---|
    /// | One server | `redis://[USER:PASSWORD@]HOST[:PORT][/DB]`, or `unix://PATH` |
    /// | Cluster | the same, with one or more of its nodes: `redis://HOST:PORT,HOST:PORT` |
    /// | Sentinel | `redis+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT]/SERVICE[/DB]` |
    /// | TLS | `rediss://…` or `rediss+sentinel://…` |
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder().connect(url).await
    }

    /// Uses a connection of your own, such as a `ConnectionManager` or a `ClusterConnection`.
    ///
    /// Reconnecting is then that connection's job. [`subscribe`](Self::subscribe) and
    /// [`Step::wait_for_replicas`] need connections of their own, so they fail on such a handle.
    pub async fn from_connection<C>(connection: C) -> Result<Self, Error>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        Self::builder().from_connection(connection).await
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn start(
        settings: &Builder,
        topology: Option<Arc<Topology>>,
        connection: Connection,
        cluster: bool,
    ) -> Self {
        let timeout = settings.timeout;
        let redis = Self(Arc::new(Inner {
            link: Link::new(topology.clone(), Some(connection), timeout),
            replicated_link: Link::new(topology.clone(), None, timeout),
            queues: RwLock::default(),
            failovers: watch::Sender::new(()),
            pending_calls: PendingCalls::new(settings.max_waiting, cluster),
            topology,
            timeout,
            cluster,
        }));
        drop(redis.queues());
        redis
    }

    /// Starts the handle's tasks unless they are running.
    fn queues(&self) -> MappedRwLockReadGuard<'_, Queues> {
        let inner = &self.0;
        fn running(queues: &Option<Queues>) -> Option<&Queues> {
            queues.as_ref().filter(|queues| !queues.plain.is_closed())
        }
        if let Ok(queues) = RwLockReadGuard::try_map(inner.queues.read(), running) {
            return queues;
        }
        let mut queues = inner.queues.write();
        if running(&queues).is_none() {
            let batcher = |link: &Arc<Link>, replica_wait| {
                Batcher { link: Arc::clone(link), cluster: inner.cluster, replica_wait }.spawn()
            };
            let replicated = batcher(&inner.replicated_link, Some(inner.timeout / 2));
            *queues = Some(Queues { plain: batcher(&inner.link, None), replicated });
            if let Some(topology) = inner.topology.clone().filter(|it| it.has_sentinels()) {
                tokio::spawn(follow_sentinels(Arc::downgrade(inner), topology));
            }
        }
        RwLockReadGuard::map(RwLockWriteGuard::downgrade(queues), |queues| {
            queues.as_ref().expect("it has just been set")
        })
    }

    /// Whether the keys are spread over a Cluster.
    pub fn is_cluster(&self) -> bool {
        self.0.cluster
    }

    /// The place for tasks that need this handle: the current runtime, or outside any, the one that
    /// connected.
    pub fn runtime(&self) -> Handle {
        self.0.link.runtime()
    }

    /// How many times this handle has connected anew, perhaps to another server.
    pub fn connections(&self) -> u64 {
        self.0.link.generation() + self.0.replicated_link.generation()
    }

    /// How many calls this handle has sent a second time. A step that leaves no trace cannot
    /// recognise its repeat, but its caller can see whether this number moved meanwhile.
    pub fn resends(&self) -> u64 {
        self.0.link.resends.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Begins one run of `script`. Add its keys, then its arguments, with [`Step::arg`].
    pub fn step(&self, script: &'static Script) -> Step<'_> {
        let mut command = Cmd::with_capacity(12, 256);
        command.arg("EVALSHA").arg(&script.program(false).hash).arg(script.keys);
        Step { redis: self, script, command, replicas: 0 }
    }

    /// Sends a plain command. It must be safe to send twice, and must not block.
    pub async fn command<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        let _pending = self.0.pending_calls.take(None)?;
        decode(self.0.link.call(Request::One(command)).await?)
    }

    /// Like [`command`](Self::command), but commands that wait at the same moment travel together.
    pub async fn pipelined<T: FromRedisValue>(&self, command: Cmd) -> Result<T, Error> {
        let (inner, pending) = (&*self.0, self.0.pending_calls.take(None)?);
        // A Cluster's pipeline goes to one node.
        if inner.cluster || pending.alone {
            return decode(Box::pin(inner.link.call(Request::One(&command))).await?);
        }
        let (reply, answer) = oneshot::channel();
        let _ = self.queues().plain.send(Waiting {
            script: None,
            command,
            replicas: 0,
            reply,
            pending,
        });
        receive(answer).await
    }
}

/// A replaced primary goes on accepting writes, and losing them, until a Sentinel reaches it. So
/// waiting for an error is not enough.
async fn follow_sentinels(handle: Weak<Inner>, topology: Arc<Topology>) {
    let (mut sentinel, mut known) = (None, None);
    while handle.strong_count() > 0 {
        if let Ok(primary) = topology.locate_primary(&mut sentinel).await
            && let Some(inner) = handle.upgrade()
        {
            inner.link.follow(&primary);
            inner.replicated_link.follow(&primary);
            if known.replace(primary.clone()).is_some_and(|old| old != primary) {
                inner.failovers.send_replace(());
            }
        }
        tokio::time::sleep(SENTINEL_POLL).await;
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis").field("cluster", &self.0.cluster).finish_non_exhaustive()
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
    /// half of the handle's timeout; then the step fails with [`ErrorKind::NotReplicated`], though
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
        let replies =
            Box::pin(batch::evaluate(&inner.link, self.script, &self.command, None)).await?;
        decode(replies.into_iter().next().ok_or_else(Error::unexpected_reply)?)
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
        self.redis.0.pending_calls.take(batch::words(&self.command).nth(batch::HEADER))
    }

    fn enqueue(self, pending: PendingCall) -> Answer {
        let Self { redis, script, command, replicas } = self;
        let (reply, answer) = oneshot::channel();
        let queues = redis.queues();
        let queue = if replicas == 0 { &queues.plain } else { &queues.replicated };
        let _ = queue.send(Waiting { script: Some(script), command, replicas, reply, pending });
        answer
    }
}

type Answer = oneshot::Receiver<Result<Value, Error>>;

async fn receive<T: FromRedisValue>(answer: Answer) -> Result<T, Error> {
    decode(answer.await.map_err(|_| {
        Error::new(ErrorKind::ConnectionLost, "the runtime of the Redis handle's tasks has stopped")
    })??)
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("replicas", &self.replicas).finish_non_exhaustive()
    }
}
