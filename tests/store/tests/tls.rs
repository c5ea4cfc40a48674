//! TLS to every server, in a process of its own, which must be left with no provider installed.

use std::time::Duration;

use rustls::crypto::CryptoProvider;
use sqlx::PgPool;
use staunch::{cache::PostgresChanges, idempotency::PostgresStore, redis::Redis};
use testkit::{Cluster, Postgres, RedisConfig};

#[tokio::test]
async fn tls_works_everywhere_and_leaves_the_programs_own_clients_alone() {
    let secured = RedisConfig::new().tls();
    let (server, cluster) = tokio::join!(secured.clone().start(), Cluster::start(secured));
    for url in [server.url(), cluster.url()] {
        let settings = Redis::builder().connect_timeout(Duration::from_secs(20));
        let redis = settings.root_certificate(server.certificate()).connect(url).await.unwrap();
        redis.subscribe("news").await.unwrap();
    }

    let mut postgres = Postgres::start_with(&["wal_level=logical"]).await;
    let root = postgres.require_tls().await.display().to_string();
    let verified = format!("sslmode=verify-full&sslrootcert={root}");
    PostgresStore::connect(format!("{}?{verified}", postgres.url())).await.unwrap();
    let users = "CREATE PUBLICATION news; CREATE USER scram REPLICATION PASSWORD 'wörd';
        SET password_encryption = md5; CREATE USER md5 REPLICATION PASSWORD 'wörd'";
    sqlx::raw_sql(users).execute(&PgPool::connect(&postgres.url()).await.unwrap()).await.unwrap();
    let authority = format!("sslmode=verify-ca&sslrootcert={root}");
    for (login_and_host, options, refusal) in [
        ("scram:wörd@127.0.0.1", &*verified, None),
        ("md5:wörd@127.0.0.1", "", None),
        ("scram:wörd@localhost", "sslmode=require", None),
        ("scram:wörd@localhost", &authority, None),
        ("scram:wörd@localhost", &verified, Some("not valid for name")),
        ("scram:wörd@127.0.0.1", "sslmode=verify-ca", Some("UnknownIssuer")),
        ("scram:wörd@127.0.0.1", "sslmode=disable", Some("no encryption")),
        ("scram:word@127.0.0.1", "", Some("password authentication failed")),
    ] {
        let url = format!("postgres://{login_and_host}:{}/postgres?{options}", postgres.port());
        match (PostgresChanges::connect(&url, "cache", "news").await, refusal) {
            (Ok(_), None) => {}
            (Err(error), Some(cause)) if error.to_string().contains(cause) => {}
            (outcome, _) => panic!("{url}: {outcome:?}"),
        }
    }

    assert!(CryptoProvider::get_default().is_none());
    // This panics unless the build has exactly one provider.
    #[allow(deprecated, reason = "many libraries still call it")]
    let _ = rustls::ClientConfig::builder();
}
