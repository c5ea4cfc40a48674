use crate::{RedisConfig, RedisServer, port::Port, wait_for, wait_until};

const PRIMARIES: usize = 3;
const SLOTS: usize = 16_384;

/// A Redis Cluster of three primaries.
#[derive(Debug)]
pub struct Cluster {
    /// The primaries, then any replicas in the same order.
    pub nodes: Vec<RedisServer>,
    bus_ports: Vec<Port>,
    config: RedisConfig,
}

impl Cluster {
    /// Starts the primaries with `config`, and waits until every slot is served.
    pub async fn start(config: RedisConfig) -> Self {
        Self::start_with(PRIMARIES, config).await
    }

    /// One node that has every slot. It cannot take replicas or move a slot.
    pub async fn start_alone(config: RedisConfig) -> Self {
        Self::start_with(1, config).await
    }

    async fn start_with(primaries: usize, config: RedisConfig) -> Self {
        let mut cluster = Self { nodes: Vec::new(), bus_ports: Vec::new(), config };
        for index in 0..primaries {
            let (first, end) = (index * SLOTS / primaries, (index + 1) * SLOTS / primaries);
            let (first, last) = (first.to_string(), (end - 1).to_string());
            cluster.add_node(index + 1).await;
            cluster.nodes[index].execute(&["CLUSTER", "ADDSLOTSRANGE", &first, &last]).await;
        }
        cluster.wait_until_whole().await;
        cluster
    }

    /// Gives each primary a replica.
    pub async fn add_replicas(&mut self) {
        for _ in 0..PRIMARIES {
            self.add_node(0).await;
        }
        for (primary, replica) in self.nodes.iter().zip(&self.nodes[PRIMARIES..]) {
            let id = id_of(primary).await;
            wait_for("a node to know its primary", || async {
                replica.try_query::<()>(&["CLUSTER", "REPLICATE", &id]).await.ok()
            })
            .await;
        }
        for (primary, replica) in self.nodes.iter().zip(&self.nodes[PRIMARIES..]) {
            // PUBLISH does not pass through a Cluster's replication stream, but this does.
            wait_until("a replica to connect", || async {
                replica.info("master_link_status").await == "up"
            })
            .await;
            primary.execute(&["FUNCTION", "FLUSH"]).await;
            primary.wait_for_replica(replica).await;
        }
        self.wait_until_whole().await;
    }

    async fn add_node(&mut self, epoch: usize) {
        let bus = Port::reserve();
        let config = self.config.clone().set("cluster-enabled", "yes");
        let node = config.set("cluster-port", bus.number).start().await;
        node.execute(&["CLUSTER", "SET-CONFIG-EPOCH", &epoch.to_string()]).await;
        for (other, bus) in self.nodes.iter().zip(&self.bus_ports) {
            let (port, bus) = (other.port().to_string(), bus.number.to_string());
            node.execute(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus]).await;
        }
        self.nodes.push(node);
        self.bus_ports.push(bus);
    }

    async fn wait_until_whole(&self) {
        for node in &self.nodes {
            wait_until("the Cluster to form", || async {
                node.query::<String>(&["CLUSTER", "INFO"]).await.contains("cluster_state:ok")
            })
            .await;
        }
    }

    /// The URL of the first node.
    pub fn url(&self) -> String {
        self.nodes[0].url()
    }

    /// The slot of a key.
    pub async fn slot_of(&self, key: &str) -> u16 {
        self.nodes[0].query(&["CLUSTER", "KEYSLOT", key]).await
    }

    /// The index in `nodes` of the primary that owns a slot.
    pub async fn owner_of(&self, slot: u16) -> usize {
        for (index, node) in self.nodes.iter().enumerate() {
            let table: String = node.query(&["CLUSTER", "NODES"]).await;
            let own = table.lines().find(|line| line.contains("myself")).unwrap_or_default();
            let owns = own.split(' ').skip(8).any(|range| {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                matches!((first.parse(), last.parse()), (Ok(a), Ok(b)) if (a..=b).contains(&slot))
            });
            if owns {
                return index;
            }
        }
        panic!("no node owns slot {slot}");
    }

    /// Starts to move a slot to the next primary, and moves no key: those that exist stay, and new
    /// ones go there. Gives the old owner, the new one and the third primary.
    pub async fn begin_move(&self, slot: u16) -> [&RedisServer; 3] {
        let owner = self.owner_of(slot).await;
        let [from, to, third] = [0, 1, 2].map(|step| &self.nodes[(owner + step) % PRIMARIES]);
        let slot = slot.to_string();
        to.execute(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id_of(from).await]).await;
        from.execute(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id_of(to).await]).await;
        [from, to, third]
    }

    /// Moves a slot to the next primary, key by key, while clients carry on.
    pub async fn move_slot(&self, slot: u16) {
        let [from, to, third] = self.begin_move(slot).await;
        let (slot, to_id) = (slot.to_string(), id_of(to).await);
        let port = to.port().to_string();
        loop {
            let keys: Vec<String> = from.query(&["CLUSTER", "GETKEYSINSLOT", &slot, "16"]).await;
            if keys.is_empty() {
                break;
            }
            let mut migrate = vec!["MIGRATE", "127.0.0.1", &port, "", "0", "30000"];
            migrate.extend(self.config.password.iter().flat_map(|password| ["AUTH", password]));
            migrate.push("KEYS");
            migrate.extend(keys.iter().map(String::as_str));
            from.execute(&migrate).await;
        }
        for node in [to, from, third] {
            node.execute(&["CLUSTER", "SETSLOT", &slot, "NODE", &to_id]).await;
        }
        // The new owner's claim must outrank the others' everywhere before the next move.
        for node in [from, third] {
            wait_until("the Cluster to agree on a move", || async {
                let epoch = to.query::<String>(&["CLUSTER", "NODES"]).await;
                epoch_of(&epoch, &to_id)
                    == epoch_of(&node.query::<String>(&["CLUSTER", "NODES"]).await, &to_id)
            })
            .await;
        }
    }
}

async fn id_of(node: &RedisServer) -> String {
    node.query(&["CLUSTER", "MYID"]).await
}

fn epoch_of<'a>(table: &'a str, id: &str) -> Option<&'a str> {
    table.lines().find(|line| line.starts_with(id))?.split(' ').nth(6)
}
