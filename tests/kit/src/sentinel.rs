use crate::{RedisConfig, RedisServer, wait_for, wait_until};

const SERVICE: &str = "main";

/// A primary and its replica, watched by one Sentinel.
#[derive(Debug)]
pub struct Sentinel {
    /// The Sentinel itself, which asks for no password.
    pub sentinel: RedisServer,
    /// The current primary.
    pub primary: RedisServer,
    /// The current replica.
    pub replica: RedisServer,
    config: RedisConfig,
}

impl Sentinel {
    /// Starts all three, the data servers with `config`.
    pub async fn start(config: RedisConfig) -> Self {
        let primary = config.clone().start().await;
        let replica = primary.start_replica().await;
        let mut watching = RedisConfig::new()
            .set("sentinel monitor", format!("{SERVICE} 127.0.0.1 {} 1", primary.port()))
            // Failovers happen when a test asks, never because the machine is busy.
            .set("sentinel down-after-milliseconds", format!("{SERVICE} 60000"))
            .set("sentinel failover-timeout", format!("{SERVICE} 10000"));
        (watching.valkey, watching.tls) = (config.valkey, config.tls.clone());
        if let Some(password) = &config.password {
            watching = watching.set("sentinel auth-pass", format!("{SERVICE} {password:?}"));
        }
        let sentinel = RedisServer::launch(watching, true).await;
        // Its usual periods would make each failover take many seconds.
        let hurry = "SENTINEL DEBUG INFO-PERIOD 200 PING-PERIOD 500 PUBLISH-PERIOD 200";
        sentinel.execute(&Vec::from_iter(hurry.split(' '))).await;
        Self { sentinel, primary, replica, config }
    }

    /// A `redis+sentinel://` URL.
    pub fn url(&self) -> String {
        self.config.url("+sentinel", &format!("127.0.0.1:{}/{SERVICE}", self.sentinel.port()))
    }

    /// Kills the primary, has the replica promoted, and brings the old primary back as its replica.
    pub async fn fail_over(&mut self) {
        self.wait_for_candidate().await;
        self.primary.kill();
        self.promote().await;
        self.replica.restart().await;
        self.rejoin().await;
    }

    /// Has the replica promoted while the primary lives, and swaps the two fields. The old primary
    /// accepts writes for a while yet, and loses them.
    pub async fn promote(&mut self) {
        let promoted = self.replica.port();
        wait_until("the Sentinel to name the new primary", || async {
            let (_, port): (String, u16) =
                self.sentinel.query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE]).await;
            if port != promoted {
                // Refused while one is under way, or while the replica does not look fit.
                let _ = self.sentinel.try_query::<()>(&["SENTINEL", "FAILOVER", SERVICE]).await;
            }
            port == promoted
        })
        .await;
        std::mem::swap(&mut self.primary, &mut self.replica);
    }

    /// Makes the old primary a replica after [`promote`](Self::promote), and waits until it is.
    pub async fn rejoin(&self) {
        self.replica.execute(&["REPLICAOF", "127.0.0.1", &self.primary.port().to_string()]).await;
        self.primary.wait_for_replica(&self.replica).await;
    }

    async fn wait_for_candidate(&self) {
        wait_for("the Sentinel to see a fit replica", || async {
            let replicas: Vec<std::collections::HashMap<String, String>> =
                self.sentinel.query(&["SENTINEL", "REPLICAS", SERVICE]).await;
            replicas.into_iter().find(|replica| {
                replica["port"] == self.replica.port().to_string()
                    && replica["flags"] == "slave"
                    && replica["master-link-status"] == "ok"
            })
        })
        .await;
    }
}
