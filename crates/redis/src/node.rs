//! One connection to one server, and how it is opened: its socket, TLS and login.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, IntoConnectionInfo, Pipeline, RedisConnectionInfo,
    RedisFuture, RedisResult, Value,
    aio::{ConnectionLike, MultiplexedConnection, PubSub},
    cluster_async::Connect,
};
use staunch_store::{
    lease::Owner,
    tls::{Connector, Stream},
};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Error, ErrorKind,
    builder::Credentials,
    error::SLOT_MOVING,
    wire::{within, words},
};

/// The Cluster client opens its connections through a plain function, to which it passes little but
/// a user name. So it is given a dialer's ID as that name.
static DIALERS: Mutex<BTreeMap<String, Weak<Dialer>>> = Mutex::new(BTreeMap::new());

/// Opens connections to the servers of one deployment.
pub(crate) struct Dialer {
    pub id: String,
    login: RedisConnectionInfo,
    credentials: Option<Credentials>,
    tls: Option<Connector>,
    timeout: Duration,
    /// How many calls have lost their connection, and so may have been sent again.
    pub lost_replies: AtomicU64,
}

#[derive(Clone)]
pub(crate) struct Node {
    connection: MultiplexedConnection,
    shared: Arc<Shared>,
    /// ASKING covers only the next command on its connection. The Cluster client sends the two
    /// apart, and under load another call's command comes between. So it is held back until then.
    is_asking: bool,
}

struct Shared {
    address: ConnectionAddr,
    dialer: Arc<Dialer>,
    _driver: AbortOnDropHandle<()>,
}

impl Dialer {
    pub fn new(
        login: RedisConnectionInfo,
        credentials: Option<Credentials>,
        tls: Option<Connector>,
        timeout: Duration,
    ) -> Arc<Self> {
        let id = Owner::random().to_string();
        let dialer =
            Arc::new(Self { id, login, credentials, tls, timeout, lost_replies: 0.into() });
        let mut all = DIALERS.lock();
        all.retain(|_, other| other.strong_count() > 0);
        all.insert(dialer.id.clone(), Arc::downgrade(&dialer));
        dialer
    }

    pub async fn node(self: &Arc<Self>, address: ConnectionAddr) -> Result<Node, Error> {
        let config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(1024);
        let open = async {
            let (login, stream) = tokio::try_join!(self.login(), self.stream(&address))?;
            let (connection, driver) =
                MultiplexedConnection::new_with_config(&login, stream, config).await?;
            Ok((connection, AbortOnDropHandle::new(tokio::spawn(driver))))
        };
        let opened = within(self.timeout, open).await;
        let (connection, _driver) = opened.map_err(|error| error.while_connecting(&address))?;
        Ok(Node {
            connection,
            is_asking: false,
            shared: Arc::new(Shared { address, dialer: self.clone(), _driver }),
        })
    }

    pub async fn pubsub(&self, address: &ConnectionAddr) -> Result<PubSub, Error> {
        let (login, stream) = tokio::try_join!(self.login(), self.stream(address))?;
        Ok(PubSub::new(&login, stream).await?)
    }

    async fn login(&self) -> Result<RedisConnectionInfo, Error> {
        let Some(credentials) = &self.credentials else { return Ok(self.login.clone()) };
        let (user, password) = credentials().await.map_err(|error| {
            Error::new(ErrorKind::Unreachable, format_args!("there are no credentials: {error}"))
        })?;
        Ok(self.login.clone().set_username(user).set_password(password))
    }

    async fn stream(&self, address: &ConnectionAddr) -> Result<Box<dyn Stream>, Error> {
        let open = async {
            match address {
                ConnectionAddr::Tcp(host, port) => {
                    let socket = TcpStream::connect((host.as_str(), *port)).await?;
                    socket.set_nodelay(true)?;
                    match &self.tls {
                        Some(tls) => tls.secure(host, socket).await,
                        None => Ok(Box::new(socket) as _),
                    }
                }
                #[cfg(unix)]
                ConnectionAddr::Unix(path) => {
                    Ok(Box::new(tokio::net::UnixStream::connect(path).await?) as _)
                }
                _ => Err(io::ErrorKind::Unsupported.into()),
            }
        };
        open.await.map_err(|error: io::Error| Error::new(ErrorKind::Unreachable, error))
    }
}

impl Node {
    pub fn address(&self) -> &ConnectionAddr {
        &self.shared.address
    }

    pub async fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        let reply = self.connection.send_packed_command(command).await;
        self.received(command, reply)
    }

    fn received(&self, command: &Cmd, reply: RedisResult<Value>) -> RedisResult<Value> {
        let is_script = || words(command).next().is_some_and(|name| name.starts_with(b"EVAL"));
        match reply.inspect_err(|_| self.lost_reply())? {
            // The Cluster client would go on trying until the move is over. Under another name the
            // error reaches the batcher, which can often do better.
            Value::ServerError(error) if error.code() == "TRYAGAIN" && is_script() => {
                redis::parse_redis_value(
                    format!("-{SLOT_MOVING} the keys are on two nodes\r\n").as_bytes(),
                )
            }
            reply => Ok(reply),
        }
    }

    fn lost_reply(&self) {
        self.shared.dialer.lost_replies.fetch_add(1, Relaxed);
    }
}

impl ConnectionLike for Node {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async move {
            if words(command).eq([b"ASKING"]) {
                self.is_asking = true;
                return Ok(Value::Okay);
            } else if !self.is_asking {
                return self.send(command).await;
            }
            let mut alone = Pipeline::new();
            let mut replies =
                self.req_packed_commands(alone.add_command(command.clone()), 0, 1).await?;
            Ok(replies.pop().unwrap_or(Value::Nil))
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(async move {
            let replies = if std::mem::take(&mut self.is_asking) {
                let mut asking = Pipeline::new();
                asking.cmd("ASKING");
                commands.cmd_iter().for_each(|command| _ = asking.add_command(command.clone()));
                self.connection.req_packed_commands(&asking, offset + 1, count).await
            } else {
                self.connection.req_packed_commands(commands, offset, count).await
            };
            let replies = replies.inspect_err(|_| self.lost_reply())?;
            let pairs = commands.cmd_iter().skip(offset).zip(replies);
            pairs.map(|(command, reply)| self.received(command, Ok(reply))).collect()
        })
    }

    fn get_db(&self) -> i64 {
        self.connection.get_db()
    }
}

impl Connect for Node {
    fn connect_with_config<'a, T: IntoConnectionInfo + Send + 'a>(
        server: T,
        _: AsyncConnectionConfig,
    ) -> RedisFuture<'a, Self> {
        Box::pin(async move {
            let server = server.into_connection_info()?;
            let id = server.redis_settings().username().unwrap_or_default();
            let dialer = DIALERS.lock().get(id).and_then(Weak::upgrade);
            let dialer = dialer.ok_or_else(|| io::Error::other("the handle has been dropped"))?;
            Ok(dialer.node(server.addr().clone()).await.map_err(io::Error::other)?)
        })
    }
}
