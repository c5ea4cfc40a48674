//! What stored records depend on: fingerprints, record IDs and the encoding of results.

mod codec;
mod fingerprint;
mod key;
mod untagged;

use rand::{RngExt, rngs::StdRng};
use serde_json::Value;

fn random_text(rng: &mut StdRng) -> String {
    let letters = ['a', 'b', '"', '\\', '\n', '\0', 'é', '😀', ':', '%', '{', '}', '3', 'A', '*'];
    (0..rng.random_range(0..5)).map(|_| letters[rng.random_range(0..letters.len())]).collect()
}

fn random_json(rng: &mut StdRng, depth: u32) -> Value {
    match rng.random_range(0..if depth == 0 { 6 } else { 9 }) {
        0 => Value::Null,
        1 => rng.random::<bool>().into(),
        2 => (rng.random::<i64>() >> rng.random_range(0..64)).into(),
        3 => rng.random::<u64>().into(),
        4 => f64::from_bits(rng.random()).into(),
        5 => random_text(rng).into(),
        6 => (0..rng.random_range(0..4)).map(|_| random_json(rng, depth - 1)).collect(),
        _ => (0..rng.random_range(0..5))
            .map(|_| (random_text(rng), random_json(rng, depth - 1)))
            .collect(),
    }
}

#[track_caller]
fn fails_with<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, words: &str) {
    let why = result.expect_err(words).to_string();
    assert!(why.contains(words), "{why}");
}
