//! One connection of any kind, and what is asked of a server when connecting.

use std::{any::Any, collections::HashMap, sync::Arc};

use redis::{
    Cmd, ConnectionAddr, Pipeline, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster_async::ClusterConnection,
};

use crate::{Error, ErrorKind, durability, link::decode};

#[derive(Clone)]
pub(crate) enum Connection {
    Node(MultiplexedConnection, Arc<ConnectionAddr>),
    Cluster(ClusterConnection),
    Foreign(Arc<dyn Fn() -> Box<dyn ConnectionLike + Send> + Send + Sync>),
}

impl Connection {
    pub fn adopt<C: ConnectionLike + Clone + Send + Sync + 'static>(connection: C) -> Self {
        match (&connection as &dyn Any).downcast_ref::<ClusterConnection>() {
            Some(cluster) => Self::Cluster(cluster.clone()),
            None => Self::Foreign(Arc::new(move || Box::new(connection.clone()))),
        }
    }

    /// The reply as it came, with any error from the server still inside it.
    pub async fn send(&mut self, command: &Cmd) -> Result<Value, Error> {
        Ok(match self {
            Self::Node(node, _) => node.send_packed_command(command).await?,
            Self::Cluster(cluster) => cluster.req_packed_command(command).await?,
            Self::Foreign(connection) => connection().req_packed_command(command).await?,
        })
    }

    pub async fn send_all(&mut self, commands: &Pipeline) -> Result<Value, Error> {
        let count = commands.len();
        Ok(Value::Array(match self {
            Self::Node(node, _) => node.req_packed_commands(commands, 0, count).await?,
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
    /// to record the result.
    pub async fn check_scripts(&mut self) -> Result<(), Error> {
        let script = "#!lua flags=no-writes,allow-stale\nreturn 1";
        match self.send(redis::cmd("EVAL").arg(script).arg(0)).await.and_then(decode::<u8>) {
            Err(error) if matches!(error.kind(), ErrorKind::Server | ErrorKind::Forbidden) => {
                Err(Error::config(format_args!(
                    "this server or user cannot run staunch's scripts, which need EVAL and \
                     Redis 7 or Valkey ({error})"
                )))
            }
            // A server that is only busy or loading is no reason to refuse.
            _ => Ok(()),
        }
    }

    /// A field of the server's greeting, which every user may ask for, unlike INFO and ROLE.
    pub async fn hello(&mut self, field: &str) -> Result<String, Error> {
        let mut fields: HashMap<String, Value> = decode(self.send(&redis::cmd("HELLO")).await?)?;
        decode(fields.remove(field).ok_or_else(Error::unexpected_reply)?)
    }
}
