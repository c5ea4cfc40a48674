//! Pages through keys, on every primary in turn.

use redis::cluster_routing::{RoutingInfo, SingleNodeRoutingInfo};
use tokio::time::Instant;

use crate::{
    Error, Redis,
    connection::Connection,
    wire::{decode, within},
};

/// Some of the keys that [`Redis::scan`] looks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// There may be none, even when more pages follow.
    pub keys: Vec<String>,
    /// The cursor of the next page, or `None` after the last.
    pub next: Option<String>,
}

impl Redis {
    /// Looks at about `count` keys and gives those that start with `prefix`. Pass `None`, then each
    /// page's `next`. A key that exists throughout comes at least once, unless slots move or a
    /// primary changes meanwhile.
    pub async fn scan(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        count: usize,
    ) -> Result<Page, Error> {
        let parse = |cursor: &str| {
            let (node, position) = cursor.split_once('-')?;
            Some((node.parse::<usize>().ok()?, position.parse::<u64>().ok()?))
        };
        let bad_cursor = || Error::config("this cursor did not come from a scan of this Redis");
        let (node, position) = cursor.map_or(Some((0, 0)), parse).ok_or_else(bad_cursor)?;
        let mut scan = redis::cmd("SCAN");
        scan.arg(position).arg("MATCH").arg(starts_with(prefix)).arg("COUNT").arg(count.max(1));

        self.ready().await?;
        let ((position, keys), nodes): ((u64, Vec<String>), usize) = if self.is_cluster() {
            let on_one_node = async {
                let (mut connection, _) = self.0.link.connection(Instant::now()).await?;
                let primaries = connection.primaries().await?;
                let (host, port) = primaries.get(node).cloned().ok_or_else(bad_cursor)?;
                let route =
                    RoutingInfo::SingleNode(SingleNodeRoutingInfo::ByAddress { host, port });
                let reply = match connection {
                    Connection::Cluster(mut cluster) => cluster.route_command(scan, route).await?,
                    Connection::ForeignCluster(mut cluster) => {
                        cluster.route_command(scan, route).await?
                    }
                    _ => return Err(Error::config("scanning a Cluster needs a ClusterConnection")),
                };
                Ok((decode(reply)?, primaries.len()))
            };
            within(self.0.timeout, on_one_node).await?
        } else {
            (self.command(&scan).await?, 1)
        };
        let node = if position == 0 { node.saturating_add(1) } else { node };
        Ok(Page { keys, next: (node < nodes).then(|| format!("{node}-{position}")) })
    }
}

/// The pattern for `MATCH` that finds what starts with `prefix`, whatever is in that.
pub fn starts_with(prefix: &str) -> String {
    prefix.chars().flat_map(|literal| ['\\', literal]).chain(['*']).collect()
}
