//! What an engineer would write by hand: one call to claim and one to complete, guarded by a
//! token. It hashes plain JSON, renews no lease and cleans up after nothing, all of which favours it.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex},
};

use redis::{Script, aio::ConnectionLike};
use sha2::{Digest, Sha256};
use sqlx::{MySqlPool, PgPool};

use crate::stores::{Charger, Receipt, Request};

static CLAIM: LazyLock<Script> = LazyLock::new(|| {
    Script::new("return redis.call('SET', KEYS[1], ARGV[1], 'NX', 'GET', 'PX', ARGV[2])")
});
static COMPLETE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
         redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
         return 1",
    )
});
const DAY_MS: u64 = 86_400_000;

fn fingerprint(request: &Request) -> [u8; 32] {
    Sha256::digest(serde_json::to_vec(request).unwrap()).into()
}

#[derive(Clone)]
pub struct OnRedis<C>(pub C);

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Charger for OnRedis<C> {
    async fn charge(&mut self, id: String, request: &Request, size: usize) -> (Receipt, bool) {
        let (key, fingerprint) = (format!("obvious:charge:{id}"), fingerprint(request));
        let claim = [&fingerprint[..], &rand::random::<u128>().to_le_bytes()].concat();
        let old: Option<Vec<u8>> =
            CLAIM.key(&key).arg(&claim).arg(DAY_MS).invoke_async(&mut self.0).await.unwrap();
        if let Some(old) = old {
            assert_eq!(old[..32], fingerprint);
            return (serde_json::from_slice(&old[32..]).unwrap(), true);
        }
        let (receipt, mut done) = (Receipt::of(size), Vec::with_capacity(size + 64));
        done.extend(fingerprint);
        serde_json::to_writer(&mut done, &receipt).unwrap();
        let mut complete = COMPLETE.key(&key);
        assert!(
            complete
                .arg(&claim)
                .arg(done)
                .arg(DAY_MS)
                .invoke_async::<bool>(&mut self.0)
                .await
                .unwrap()
        );
        (receipt, false)
    }
}

#[derive(Clone)]
pub struct OnPostgres(pub PgPool);

impl OnPostgres {
    pub const TABLE: &str = "CREATE TABLE obvious (
        id text PRIMARY KEY, owner bytea, fingerprint bytea, result bytea, expires timestamptz);
        CREATE INDEX ON obvious (expires)";
}

impl Charger for OnPostgres {
    async fn charge(&mut self, id: String, request: &Request, size: usize) -> (Receipt, bool) {
        let (owner, fingerprint) = (rand::random::<u128>().to_le_bytes(), fingerprint(request));
        let claim = sqlx::query(
            "INSERT INTO obvious VALUES ($1, $2, $3, NULL, now() + '1 day') ON CONFLICT DO NOTHING",
        );
        if claim
            .bind(&id)
            .bind(owner)
            .bind(fingerprint)
            .execute(&self.0)
            .await
            .unwrap()
            .rows_affected()
            == 0
        {
            let read = sqlx::query_as("SELECT fingerprint, result FROM obvious WHERE id = $1");
            let (first, result): ([u8; 32], Vec<u8>) =
                read.bind(&id).fetch_one(&self.0).await.unwrap();
            assert_eq!(first, fingerprint);
            return (serde_json::from_slice(&result).unwrap(), true);
        }
        let receipt = Receipt::of(size);
        let complete = sqlx::query(
            "UPDATE obvious SET result = $3, expires = now() + '1 day' WHERE id = $1 AND owner = $2",
        );
        complete
            .bind(&id)
            .bind(owner)
            .bind(serde_json::to_vec(&receipt).unwrap())
            .execute(&self.0)
            .await
            .unwrap();
        (receipt, false)
    }
}

#[derive(Clone)]
pub struct OnMySql(pub MySqlPool);

impl OnMySql {
    pub const TABLE: &str = "CREATE TABLE obvious (id varbinary(255) PRIMARY KEY, owner binary(16),
        fingerprint binary(32), result longblob, expires datetime, INDEX (expires))";
}

impl Charger for OnMySql {
    async fn charge(&mut self, id: String, request: &Request, size: usize) -> (Receipt, bool) {
        let (owner, fingerprint) = (rand::random::<u128>().to_le_bytes(), fingerprint(request));
        let claim = "INSERT IGNORE INTO obvious VALUES (?, ?, ?, NULL, now() + INTERVAL 1 DAY)";
        let claim = sqlx::query(claim).bind(&id).bind(&owner[..]).bind(&fingerprint[..]);
        if claim.execute(&self.0).await.unwrap().rows_affected() == 0 {
            let read = sqlx::query_as("SELECT fingerprint, result FROM obvious WHERE id = ?");
            let (first, result): (Vec<u8>, Vec<u8>) =
                read.bind(&id).fetch_one(&self.0).await.unwrap();
            assert_eq!(first, fingerprint);
            return (serde_json::from_slice(&result).unwrap(), true);
        }
        let receipt = Receipt::of(size);
        let complete = "UPDATE obvious SET result = ?, expires = now() + INTERVAL 1 DAY WHERE id = ? AND owner = ?";
        let complete = sqlx::query(complete).bind(serde_json::to_vec(&receipt).unwrap());
        complete.bind(&id).bind(&owner[..]).execute(&self.0).await.unwrap();
        (receipt, false)
    }
}

type Records = HashMap<String, ([u8; 32], Vec<u8>)>;

/// It has no expiry and no bound.
#[derive(Clone, Default)]
pub struct InMemory(Arc<Mutex<Records>>);

impl Charger for InMemory {
    async fn charge(&mut self, id: String, request: &Request, size: usize) -> (Receipt, bool) {
        let fingerprint = fingerprint(request);
        {
            let mut records = self.0.lock().unwrap();
            if let Some((first, result)) = records.get(&id) {
                assert_eq!(*first, fingerprint);
                return (serde_json::from_slice(result).unwrap(), true);
            }
            records.insert(id.clone(), (fingerprint, Vec::new()));
        }
        let receipt = Receipt::of(size);
        self.0.lock().unwrap().insert(id, (fingerprint, serde_json::to_vec(&receipt).unwrap()));
        (receipt, false)
    }
}
