//! A product catalogue behind the cache: a stampede, a price change and a Redis outage.
//!
//! `cargo run --example catalogue --features full`. With no server it shows the first two in one process. With
//! `REDIS_URL=redis://HOST:PORT` it runs two instances of the shop on that Redis, through a relay of
//! its own that it switches off for the outage.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use staunch::{
    cache::Cache,
    redis::{Redis, driver::parse_redis_url},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

#[derive(Clone, Serialize, Deserialize)]
struct Product {
    name: String,
    cents: u64,
}

/// Stands in for a database with one product.
#[derive(Default)]
struct Database {
    cents: AtomicU64,
    queries: AtomicU64,
}

impl Database {
    async fn product(&self, id: &str) -> io::Result<Option<Product>> {
        self.queries.fetch_add(1, SeqCst);
        let product = Product { name: "Kettle".into(), cents: self.cents.load(SeqCst) };
        sleep(Duration::from_millis(50)).await;
        Ok((id == "42").then_some(product))
    }

    async fn set_price(&self, cents: u64) -> io::Result<()> {
        self.cents.store(cents, SeqCst);
        Ok(())
    }
}

/// One instance of the service.
#[derive(Clone)]
struct Shop {
    products: Cache<Product>,
    database: Arc<Database>,
}

impl Shop {
    async fn open(url: &str, database: &Arc<Database>) -> anyhow::Result<Self> {
        let builder = Cache::builder("example-product", Duration::from_secs(1800));
        let builder =
            if url.is_empty() { builder } else { builder.redis(Redis::connect_lazy(url)?) };
        Ok(Self { products: builder.build().await?, database: Arc::clone(database) })
    }

    async fn price(self) -> anyhow::Result<u64> {
        let product = self.products.get_or_load("42", || self.database.product("42")).await?;
        Ok(product.context("no such product")?.cents)
    }

    async fn set_price(&self, cents: u64) -> io::Result<()> {
        self.products.write("42", || self.database.set_price(cents)).await
    }
}

/// Sends 1,000 customers at once, who must all see the price `cents`.
async fn rush(shops: &[Shop], cents: u64) -> anyhow::Result<()> {
    let customers = JoinSet::from_iter(shops.iter().cycle().take(1000).cloned().map(Shop::price));
    for price in customers.join_all().await {
        ensure!(price? == cents, "a customer saw an old price");
    }
    let queries = shops[0].database.queries.swap(0, SeqCst);
    println!("  1,000 customers saw {cents} cents; database queries: {queries}");
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (database, redis_is_up) = (Arc::default(), watch::Sender::new(true));
    let shops = match std::env::var("REDIS_URL") {
        Ok(url) => {
            let url = relay(&url, redis_is_up.subscribe()).await?;
            vec![Shop::open(&url, &database).await?, Shop::open(&url, &database).await?]
        }
        Err(_) => vec![Shop::open("", &database).await?],
    };

    println!("A stampede on a cold cache");
    shops[0].set_price(2499).await?;
    rush(&shops, 2499).await?;

    println!("A price change");
    shops[0].set_price(1999).await?;
    // The instance that wrote sees it at once. The other needs a moment to hear of it.
    sleep(Duration::from_millis(200)).await;
    rush(&shops, 1999).await?;

    if shops.len() == 1 {
        println!("Set REDIS_URL to see a Redis outage too");
    } else {
        println!("Redis goes down, and the price changes meanwhile");
        redis_is_up.send_replace(false);
        shops[0].set_price(1499).await?;
        rush(&shops[..1], 1499).await?;
        println!("Redis returns, and the invalidation that was owed lands");
        redis_is_up.send_replace(true);
        timeout(Duration::from_secs(10), shops[0].products.flush()).await?;
        sleep(Duration::from_secs(1)).await;
        rush(&shops, 1499).await?;
    }
    println!("The first instance: {:?}", shops[0].products.stats());
    Ok(())
}

/// Passes connections on to Redis while `is_up`, and gives the URL that leads through it.
async fn relay(url: &str, is_up: watch::Receiver<bool>) -> anyhow::Result<String> {
    let mut url = parse_redis_url(url).context("REDIS_URL is not a Redis URL")?;
    ensure!(url.scheme() == "redis", "this example's relay needs a plain redis:// URL");
    let redis = format!("{}:{}", url.host_str().context("no host")?, url.port().unwrap_or(6379));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    url.set_host(Some("127.0.0.1"))?;
    url.set_port(Some(listener.local_addr()?.port())).ok().context("no port")?;
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (redis, mut is_up) = (redis.clone(), is_up.clone());
            tokio::spawn(async move {
                let pass_on = async {
                    let mut server = TcpStream::connect(redis).await?;
                    server.set_nodelay(true).and(client.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                };
                tokio::select! {
                    biased;
                    _ = is_up.wait_for(|up| !up) => {}
                    _ = pass_on => {}
                }
            });
        }
    });
    Ok(url.into())
}
