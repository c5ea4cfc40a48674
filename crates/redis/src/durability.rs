//! Whether a server keeps what it is given. It reads INFO, as managed services forbid CONFIG.

use redis::Value;

use crate::{Error, Redis, link::decode};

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
    #[error(
        "{server} has neither an append-only file nor a replica, so a restart loses its keys; \
         set `appendonly yes` or add a replica"
    )]
    #[non_exhaustive]
    Unpersisted {
        /// `Redis`, with the node's address in a Cluster.
        server: String,
    },
}

impl Redis {
    /// Says why the primary, or any primary of a Cluster, would forget records; `None` if none
    /// would.
    pub async fn why_forgetful(&self) -> Result<Option<Forgetful>, Error> {
        let reports = reports(self.command(&redis::cmd("INFO")).await?)?;
        Ok(reports.iter().find_map(Report::why_forgetful))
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
        let has_log = self.field("aof_enabled") == Some("1");
        (!has_replica && !has_log).then_some(Forgetful::Unpersisted { server })
    }
}
