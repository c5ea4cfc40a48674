//! Whether a server keeps what it is given. It reads INFO, as managed services forbid CONFIG.

use redis::Value;

use crate::{Error, Redis, wire::decode};

/// Why a server would forget records. The text names the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Forgetful {
    /// It drops live keys when its memory is full.
    #[error(
        "{server} evicts keys when its memory is full (maxmemory-policy {policy}); \
         set `maxmemory-policy noeviction`"
    )]
    #[non_exhaustive]
    Evicts {
        /// `Redis`, with the node's address in a Cluster.
        server: String,
        /// Its eviction policy.
        policy: String,
    },
    /// It loses recent writes when it restarts.
    #[error("{server} has no append-only file, so a restart loses its keys; set `appendonly yes`")]
    #[non_exhaustive]
    Unpersisted {
        /// `Redis`, with the node's address in a Cluster.
        server: String,
    },
    /// It has a replica and no append-only file. If it restarts before it is failed over, it comes
    /// back empty, and its replicas copy that.
    #[error(
        "{server} has no append-only file, so a restart empties it and then its replicas; \
         set `appendonly yes`, or use `RedisStore::with_managed_failover` if your provider always \
         promotes a replica instead"
    )]
    #[non_exhaustive]
    OnlyReplicated {
        /// `Redis`, with the node's address in a Cluster.
        server: String,
    },
}

impl Redis {
    /// Says why the primary, or any primary of a Cluster, would forget records; `None` if none
    /// would. Of several reasons it gives the worst. A user who may not run INFO gets
    /// [`ErrorKind::Forbidden`](crate::ErrorKind::Forbidden).
    pub async fn why_forgetful(&self) -> Result<Option<Forgetful>, Error> {
        let reports = reports(self.command(&redis::cmd("INFO")).await?)?;
        let rank = |why: &Forgetful| match why {
            Forgetful::Evicts { .. } => 0,
            Forgetful::Unpersisted { .. } => 1,
            Forgetful::OnlyReplicated { .. } => 2,
        };
        Ok(reports.iter().filter_map(Report::why_forgetful).min_by_key(rank))
    }
}

/// One server's answer to INFO.
pub(crate) struct Report {
    server: String,
    text: String,
}

/// The Cluster client sends INFO to every primary, and answers with a map by address.
pub(crate) fn reports(reply: Value) -> Result<Vec<Report>, Error> {
    let Value::Map(nodes) = reply else {
        return Ok(vec![Report { server: "Redis".to_owned(), text: decode(reply)? }]);
    };
    let report = |(address, text)| {
        Ok(Report {
            server: format!("Redis at {}", decode::<String>(address)?),
            text: decode(text)?,
        })
    };
    nodes.into_iter().map(report).collect()
}

impl Report {
    pub fn field(&self, name: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    fn why_forgetful(&self) -> Option<Forgetful> {
        let server = self.server.clone();
        let policy = self.field("maxmemory_policy").unwrap_or("not reported");
        if policy != "noeviction" && self.field("maxmemory") != Some("0") {
            return Some(Forgetful::Evicts { server, policy: policy.to_owned() });
        }
        let has_replica = self.field("connected_slaves").is_some_and(|count| count != "0");
        match self.field("aof_enabled") {
            Some("1") => None,
            _ if has_replica => Some(Forgetful::OnlyReplicated { server }),
            _ => Some(Forgetful::Unpersisted { server }),
        }
    }
}
