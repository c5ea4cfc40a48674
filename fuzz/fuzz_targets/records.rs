//! Whatever Redis holds under a record's key, reading it does not panic and the work does not run.
#![no_main]

use std::sync::LazyLock;

use staunch::{
    http::StoredResponse,
    idempotency::{
        Idempotency, Key, RedisStore,
        codec::{Codec, Serde},
    },
    redis::{
        Redis,
        driver::{Arg, Cmd, Pipeline, RedisFuture, Value, aio::ConnectionLike},
    },
};
use tokio::runtime::{Builder, Runtime};

/// A server that holds these bytes under every key.
#[derive(Clone)]
struct Holding(Vec<u8>);

impl ConnectionLike for Holding {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let record = Value::BulkString(self.0.clone());
        let reply = match command.args_iter().next() {
            Some(Arg::Simple(b"SET")) => record,
            Some(Arg::Simple(b"EVALSHA")) => {
                Value::Array(vec![Value::Array(vec![record, Value::Int(1000)])])
            }
            _ => Value::BulkString(b"cluster_enabled:0".into()),
        };
        Box::pin(std::future::ready(Ok(reply)))
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(std::future::ready(Ok(vec![Value::BulkString(self.0.clone()); count])))
    }

    fn get_db(&self) -> i64 {
        0
    }
}

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

libfuzzer_sys::fuzz_target!(|stored: &[u8]| {
    let _: Result<StoredResponse, _> = Serde.decode(stored.to_vec().into());
    if let Ok(value) = Codec::<serde_json::Value>::decode(&Serde, stored.to_vec().into()) {
        assert_eq!(Serde.encode(&value).and_then(|bytes| Serde.decode(bytes)), Ok(value));
    }

    // The fuzzer cannot guess a hash, so the key's own fingerprint is put in its place.
    let (key, mut record) = (Key::once_per_id("id", &()).unwrap(), stored.to_vec());
    if let Some(fingerprint) = record.get_mut(18..50) {
        fingerprint.copy_from_slice(key.fingerprint().digest());
    }
    RUNTIME.block_on(async {
        let store =
            RedisStore::allow_forgetful(Redis::from_connection(Holding(record)).await.unwrap());
        let work = async || -> Result<serde_json::Value, ()> { panic!("the work ran again") };
        let _ = Idempotency::new("fuzz", store).call().no_wait().run(&key, work).await;
        // Lets the dropped handle's tasks end.
        tokio::task::yield_now().await;
    });
});
