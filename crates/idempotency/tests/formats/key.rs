use std::collections::HashMap;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch_idempotency::{Error, Idempotency, Key, KeyError, MAX_ID_LEN, MemoryStore};

use crate::random_text;

#[tokio::test]
async fn different_names_scopes_and_ids_never_share_a_record() {
    let (mut rng, store, mut first) =
        (StdRng::seed_from_u64(4), MemoryStore::new(), HashMap::new());
    for n in 0..5000 {
        // One text cut in three, so that only the cuts tell many triples apart.
        let text: Vec<char> = format!("a:{}:%3A:", random_text(&mut rng)).chars().collect();
        let name_end = rng.random_range(1..text.len());
        let scope_end = rng.random_range(name_end..text.len());
        let parts = [&text[..name_end], &text[name_end..scope_end], &text[scope_end..]]
            .map(String::from_iter);
        let [name, scope, id] = &parts;
        let key = Key::once_per_id(id, &()).unwrap();
        let key = if scope.is_empty() { key } else { key.scope(scope) };
        let calls = Idempotency::new(name, store.clone());
        let outcome = calls.run(&key, || async { Ok::<_, ()>(n) }).await.unwrap();
        assert_eq!(calls.inspect(&key).await.unwrap().unwrap().key, key);
        assert_eq!(outcome.value, *first.entry(parts).or_insert(n));
    }
}

#[tokio::test]
async fn an_empty_or_overlong_part_is_an_error() {
    assert_eq!(Key::once_per_id("", &()), Err(KeyError::Empty { part: "ID" }));
    assert!(Key::once_per_id("x".repeat(MAX_ID_LEN), &()).is_ok());
    let error = Key::once_per_request("x".repeat(MAX_ID_LEN + 1), &()).unwrap_err();
    assert_eq!(error.to_string(), "the ID has 513 bytes, and at most 512 are allowed");

    let key = Key::once_per_id("17", &()).unwrap();
    for (name, key, part) in [("charge", key.clone().scope(""), "scope"), ("", key, "name")] {
        let calls = Idempotency::new(name, MemoryStore::new());
        let result = calls.run(&key, || async { Ok::<_, ()>(()) }).await;
        assert!(matches!(result, Err(Error::Key(error)) if error == KeyError::Empty { part }));
    }
}

#[test]
fn the_downstream_key_is_the_documented_one() {
    let key = Key::once_per_id("order-17", &250).unwrap().scope("account-9");
    let downstream = Idempotency::new("charge", MemoryStore::new()).downstream_key(&key).unwrap();
    assert_eq!(downstream, "add731ec-9f85-8420-8da9-5d928248dbf2");
}
