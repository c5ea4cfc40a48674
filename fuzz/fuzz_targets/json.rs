//! The canonical form agrees with serde_json on what is JSON, and on which texts are the same.
#![no_main]

use serde_json::Value;
use staunch::idempotency::{Fingerprint, KeyError};

/// Numbers count as they are written, and only integers are sure to be written back the same.
fn keeps_its_spelling(value: &Value) -> bool {
    match value {
        Value::Number(number) => !number.is_f64(),
        Value::Array(items) => items.iter().all(keeps_its_spelling),
        Value::Object(fields) => fields.values().all(keeps_its_spelling),
        _ => true,
    }
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    match (Fingerprint::of_json(text), serde_json::from_slice::<Value>(text)) {
        (Ok(ours), Ok(value)) if keeps_its_spelling(&value) => {
            assert_eq!(Fingerprint::of_json(format!("{value:#}")), Ok(ours));
            assert_eq!(Fingerprint::of(&value), Ok(ours));
        }
        (Err(KeyError::Json { at }), Ok(_)) => panic!("valid JSON was refused at byte {at}"),
        (Ok(_), Err(error)) => {
            let why = error.to_string();
            assert!(why.contains("out of range") || why.contains("recursion"), "accepted: {why}");
        }
        _ => {}
    }
});
