//! One connection of any kind, and what is asked of a server when connecting.

use std::{
    any::Any,
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use redis::{Cmd, Pipeline, Value, aio::ConnectionLike, cluster_async::ClusterConnection};

use crate::{Error, ErrorKind, durability, node::Node, wire::decode};

/// How a deployment spreads its keys. The first connection finds out.
#[derive(Default)]
pub(crate) struct Layout {
    cluster: OnceLock<bool>,
    sharded: AtomicBool,
}

impl Layout {
    pub fn learn(&self, cluster: bool, sharded: bool) {
        self.sharded.fetch_or(cluster || sharded, Relaxed);
        let _ = self.cluster.set(cluster);
    }

    /// `None` until it has connected.
    pub fn is_cluster(&self) -> Option<bool> {
        self.cluster.get().copied()
    }

    /// Whether a script's keys must share a slot, as in a Cluster and behind some single endpoints.
    pub fn is_sharded(&self) -> bool {
        self.sharded.load(Relaxed)
    }

    /// An endpoint can be split into shards while it runs.
    pub fn heard_cross_slot(&self) {
        self.sharded.store(true, Relaxed);
    }
}

#[derive(Clone)]
pub(crate) enum Connection {
    Node(Node),
    Cluster(ClusterConnection<Node>),
    /// These two are the user's own.
    ForeignCluster(ClusterConnection),
    Foreign(Arc<dyn Fn() -> Box<dyn ConnectionLike + Send> + Send + Sync>),
}

impl Connection {
    pub fn adopt<C: ConnectionLike + Clone + Send + Sync + 'static>(connection: C) -> Self {
        match (&connection as &dyn Any).downcast_ref::<ClusterConnection>() {
            Some(cluster) => Self::ForeignCluster(cluster.clone()),
            None => Self::Foreign(Arc::new(move || Box::new(connection.clone()))),
        }
    }

    /// The reply as it came, with any error from the server still inside it.
    pub async fn send(&mut self, command: &Cmd) -> Result<Value, Error> {
        Ok(match self {
            Self::Node(node) => node.send(command).await?,
            Self::ForeignCluster(cluster) => cluster.req_packed_command(command).await?,
            Self::Cluster(cluster) => cluster.req_packed_command(command).await?,
            Self::Foreign(connection) => connection().req_packed_command(command).await?,
        })
    }

    pub async fn send_all(&mut self, commands: &Pipeline) -> Result<Value, Error> {
        let count = commands.len();
        Ok(Value::Array(match self {
            Self::Node(node) => node.req_packed_commands(commands, 0, count).await?,
            Self::ForeignCluster(cluster) => {
                cluster.req_packed_commands(commands, 0, count).await?
            }
            Self::Cluster(cluster) => cluster.req_packed_commands(commands, 0, count).await?,
            Self::Foreign(connection) => {
                connection().req_packed_commands(commands, 0, count).await?
            }
        }))
    }

    pub async fn is_cluster(&mut self) -> Result<bool, Error> {
        let mode = match durability::reports(self.send(&redis::cmd("INFO")).await?) {
            Err(error) if error.kind() == ErrorKind::Forbidden => self.hello("mode").await?,
            reports => {
                let says = |it: &durability::Report, field, value| it.field(field) == Some(value);
                let mode = reports?.iter().find_map(|it| {
                    let sentinel = says(it, "redis_mode", "sentinel").then_some("sentinel");
                    sentinel.or(says(it, "cluster_enabled", "1").then_some("cluster"))
                });
                mode.unwrap_or_default().to_owned()
            }
        };
        if mode == "sentinel" {
            return Err(Error::config("this is a Sentinel: use redis+sentinel://HOSTS/SERVICE"));
        }
        Ok(mode == "cluster")
    }

    /// Fails on a server that does not read a script's flags. It would take a claim, and then fail
    /// to record the result. Otherwise says whether it refuses a script with keys in two slots.
    pub async fn check_scripts(&mut self) -> Result<bool, Error> {
        let script = "#!lua flags=no-writes,allow-stale\nreturn 1";
        match self.send(redis::cmd("EVAL").arg(script).arg(0)).await.and_then(decode::<u8>) {
            Err(error) if matches!(error.kind(), ErrorKind::Server | ErrorKind::Forbidden) => {
                Err(Error::config(format_args!(
                    "this server or user cannot run staunch's scripts, which need EVAL and \
                     Redis 7 or Valkey ({error})"
                )))
            }
            // A server that is only busy or loading is no reason to refuse.
            _ => {
                let mut across = redis::cmd("EVAL");
                across.arg(script).arg(2).arg("staunch:a").arg("staunch:b");
                let reply = self.send(&across).await.and_then(decode::<u8>);
                Ok(reply.is_err_and(|error| error.is_cross_slot()))
            }
        }
    }

    /// A field of the server's greeting, which every user may ask for, unlike INFO and ROLE.
    pub async fn hello(&mut self, field: &str) -> Result<String, Error> {
        let mut fields: HashMap<String, Value> = decode(self.send(&redis::cmd("HELLO")).await?)?;
        decode(fields.remove(field).ok_or_else(Error::unexpected_reply)?)
    }
}
