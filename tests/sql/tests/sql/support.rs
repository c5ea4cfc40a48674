use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use sqlx::{PgPool, postgres::PgPoolOptions};
use staunch_policy::Policy;
use staunch_retry::{Retry, Rule};
use staunch_sql::Database;
use testkit::{Flavor, MySqlDatabase, Postgres, Proxy};

pub const TABLE: &str = "CREATE TABLE items (id bigint PRIMARY KEY, n bigint NOT NULL DEFAULT 0)";
pub const INSERT: &str = "INSERT INTO items (id) VALUES ($1)";
pub const IDS: &str = "SELECT id FROM items ORDER BY id";

/// A server with the table `items`. `db` reaches it through the proxy, and `direct` does not.
pub struct Rig {
    pub db: Database<sqlx::Postgres>,
    pub direct: PgPool,
    pub proxy: Proxy,
    pub server: Postgres,
}

impl Rig {
    pub async fn start(connections: u32) -> Self {
        let server = Postgres::start().await;
        let proxy = Proxy::start(server.port(), 1).await;
        let direct = PgPool::connect(&server.url()).await.unwrap();
        sqlx::raw_sql(TABLE).execute(&direct).await.unwrap();
        let pool = PgPoolOptions::new().max_connections(connections).test_before_acquire(false);
        let db = Database::new(pool.connect_lazy(&server.url_via(proxy.port())).unwrap());
        Self { db, direct, proxy, server }
    }

    pub async fn ids(&self) -> Vec<i64> {
        sqlx::query_scalar(IDS).fetch_all(&self.direct).await.unwrap()
    }

    /// Makes each commit that inserted a row wait for the lock that this returns.
    pub async fn hold_commits(&self) -> sqlx::PgTransaction<'static> {
        let trigger = "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
                $$ BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON items INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION hold()";
        sqlx::raw_sql(trigger).execute(&self.direct).await.unwrap();
        let mut holder = self.direct.begin().await.unwrap();
        sqlx::raw_sql("SELECT pg_advisory_xact_lock(7)").execute(&mut *holder).await.unwrap();
        holder
    }

    /// Waits until `count` sessions are running `query`.
    pub async fn wait_for_running(&self, query: &str, count: i64) {
        let sql = "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = $1";
        testkit::wait_until(query, || async {
            let running = sqlx::query_scalar::<_, i64>(sql).bind(query).fetch_one(&self.direct);
            running.await.unwrap() == count
        })
        .await;
    }
}

/// As [`Rig`], on MySQL or MariaDB.
pub struct MySqlRig {
    pub db: Database<sqlx::MySql>,
    pub direct: sqlx::MySqlPool,
    pub proxy: Proxy,
    pub database: MySqlDatabase,
}

impl MySqlRig {
    pub async fn start(flavor: Flavor, connections: u32) -> Self {
        Self::on(flavor.database().await, connections).await
    }

    pub async fn on(database: MySqlDatabase, connections: u32) -> Self {
        let proxy = Proxy::start(database.port(), 1).await;
        let direct = sqlx::MySqlPool::connect(&database.url()).await.unwrap();
        sqlx::raw_sql(TABLE).execute(&direct).await.unwrap();
        let pool = sqlx::mysql::MySqlPoolOptions::new().max_connections(connections);
        let pool = pool.test_before_acquire(false).connect_lazy(&database.url_via(proxy.port()));
        Self { db: Database::new(pool.unwrap()), direct, proxy, database }
    }

    pub async fn ids(&self) -> Vec<i64> {
        sqlx::query_scalar(IDS).fetch_all(&self.direct).await.unwrap()
    }

    /// How many sessions in this database are running a statement like `pattern`.
    pub async fn running(&self, pattern: &str) -> i64 {
        let sql = "SELECT count(*) FROM information_schema.processlist
            WHERE db = database() AND id <> connection_id() AND info LIKE ?";
        sqlx::query_scalar(sql).bind(pattern).fetch_one(&self.direct).await.unwrap()
    }
}

/// Makes two modules of the same items, with `FLAVOR` as MariaDB and as MySQL.
macro_rules! on_both_flavors {
    ($($item:item)*) => {
        mod mariadb {
            const FLAVOR: testkit::Flavor = testkit::Flavor::MariaDb;
            $($item)*
        }

        mod mysql {
            const FLAVOR: testkit::Flavor = testkit::Flavor::MySql;
            $($item)*
        }
    };
}

pub(crate) use on_both_flavors;

pub async fn sqlite(connections: u32) -> (sqlx::SqlitePool, tempfile::TempDir) {
    use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};

    let folder = tempfile::tempdir().unwrap();
    let file = SqliteConnectOptions::new().filename(folder.path().join("db"));
    let file = file.create_if_missing(true).synchronous(SqliteSynchronous::Off);
    let pool = SqlitePoolOptions::new().max_connections(connections).connect_lazy_with(file);
    sqlx::query(TABLE).execute(&pool).await.unwrap();
    (pool, folder)
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU32>);

impl Counter {
    /// Adds one, and gives the new count.
    pub fn add(&self) -> u32 {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub fn get(&self) -> u32 {
        self.0.load(SeqCst)
    }

    pub fn hook(&self) -> impl Future<Output = ()> + Send + use<> {
        let this = self.clone();
        async move { _ = this.add() }
    }
}

/// Outlasts any contention, on however busy a machine.
pub fn patient() -> Policy {
    let retry = Retry::new().on_conflict(Rule::new().max_attempts(10_000));
    Policy::builder("test").retry(retry).build().unwrap()
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
