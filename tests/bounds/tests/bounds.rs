//! Input far past each stated limit is refused with a short message that names the cause, and
//! without taking memory in proportion to it.

use std::{fmt::Display, time::Duration};

use axum::{Router, body::Body, http::Request};
use staunch::{
    PolicyFile,
    cache::Cache,
    http::IdempotencyKeyLayer,
    idempotency::{Fingerprint, Idempotency, Key, MemoryStore},
    lock::Locks,
};
use tower::ServiceExt;

const MIB: usize = 1 << 20;

/// Checks the message of the error that `refusal` ends in, and the most memory that it took.
#[track_caller]
fn check<T, E: Display>(
    cause: &str,
    most_bytes: usize,
    refusal: impl Future<Output = Result<T, E>>,
) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let mut message = None;
    let used = allocation_counter::measure(|| {
        message = runtime.block_on(refusal).err().map(|it| it.to_string())
    });
    let message = message.expect("it was accepted");
    assert!(message.len() < 300 && message.contains(cause), "{message:.300}");
    assert!(used.bytes_max < most_bytes as u64, "{} bytes for: {message}", used.bytes_max);
}

async fn nothing() -> std::io::Result<Option<u8>> {
    Ok(None)
}

fn records() -> Idempotency {
    Idempotency::new("test", MemoryStore::new())
}

#[test]
fn names_that_are_too_long() {
    let huge = || "x".repeat(50 * MIB);
    let (id, scoped) = (huge(), Key::once_per_id("id", &()).unwrap().scope(huge()));
    check("at most 512", MIB, async { Key::once_per_id(id, &()) });
    check("at most 256", MIB, records().run(&scoped, nothing));

    let name = huge();
    check("1,024", MIB, async { Locks::in_process().acquire(&name, Duration::ZERO).await });
    check("1,024", 4 * MIB, async {
        let cache = Cache::builder("test", Duration::from_secs(1)).build().await.unwrap();
        cache.get_or_load(&name, nothing).await
    });
}

#[test]
fn a_batch_of_too_many_keys() {
    let keys = vec!["key"; 5_000_000];
    check("10,000", 4 * MIB, async {
        let cache = Cache::<u8>::builder("test", Duration::from_secs(1)).build().await.unwrap();
        cache
            .get_many_or_load(&keys, |_| async {
                std::io::Result::Ok(std::collections::HashMap::new())
            })
            .await
    });
}

#[test]
fn nesting_that_is_too_deep() {
    let deep = r#"{"a":"#.repeat(10 * MIB);
    check("128 deep", MIB, async { Fingerprint::of_json(&deep) });
    check("recursion limit", MIB, async { serde_json::from_str::<PolicyFile>(&deep) });
}

#[test]
fn a_request_body_that_never_ends() {
    let app = Router::new()
        .fallback(async || ())
        .layer(IdempotencyKeyLayer::new(records(), |_| Some("a".into())));
    let endless = futures_util::stream::repeat_with(|| std::io::Result::Ok(vec![0; 4096]));
    let request =
        Request::post("/").header("idempotency-key", "k").body(Body::from_stream(endless));
    check("limit of 2097152 bytes", 3 * MIB, async {
        let body = app.oneshot(request.unwrap()).await.unwrap().into_body();
        Err::<(), _>(
            String::from_utf8(axum::body::to_bytes(body, MIB).await.unwrap().into()).unwrap(),
        )
    });
}
