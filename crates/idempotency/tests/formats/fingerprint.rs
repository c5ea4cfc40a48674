use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use staunch_idempotency::{Fingerprint, Fingerprinter, KeyError, as_set};

use crate::random_json;

fn of(value: impl Serialize) -> Fingerprint {
    Fingerprint::of(&value).unwrap()
}

fn of_json(text: &str) -> Fingerprint {
    Fingerprint::of_json(text).unwrap()
}

fn of_form(form: &str) -> Fingerprint {
    Fingerprint::from_digest(Sha256::digest(form).into())
}

#[test]
fn the_canonical_form_is_the_documented_one() {
    #[derive(Serialize)]
    enum Pay {
        Cash,
        Card(u8),
        Split(u8, u8),
        Wire { to: char, note: Option<u8> },
    }
    let text = r#"{"to": "ada", "cents": 250, "tags": [true, null, 1.50]}"#;
    assert_eq!(of_json(text), of_form("{s2:tos3:adas4:tags[tn#1.50;]s5:cents#250;}"));
    assert_eq!(
        of_json(text).to_string(),
        "85f7820ba70330be5d1e8344d431de2001fe98288b1dd16e95bc8855d8f93165"
    );
    assert_eq!(of_json(r#"[1E+5, -0, "\u00e9\n", false]"#), of_form("[#1e5;#-0;s3:é\nf]"));
    assert_eq!(of_json(r#"{"a":1,"abcdefghij":2}"#), of_form("{s10:abcdefghij#2;s1:a#1;}"));
    assert_eq!(of(u128::MAX), of_form("#340282366920938463463374607431768211455;"));
    assert_eq!(
        of((1.0, 0.1f32, -0.0, 1e15, 1e16)),
        of_form("[#1.0;#0.1;#-0.0;#1000000000000000.0;#1e16;]")
    );
    assert_eq!(of((1e-5, 1e-6, 1.5e300)), of_form("[#0.00001;#1e-6;#1.5e300;]"));
    assert_eq!(
        of((1e12f32, 1e13f32, 1e-6f32, 1e-7f32)),
        of_form("[#1000000000000.0;#1e13;#0.000001;#1e-7;]")
    );
    assert_eq!(of([f64::NAN, f64::INFINITY, f64::NEG_INFINITY]), of_form("[#nan;#inf;#-inf;]"));
    assert_eq!(
        of([Pay::Cash, Pay::Card(1), Pay::Split(1, 2), Pay::Wire { to: 'x', note: None }]),
        of_form("[s4:Cash{s4:Card#1;}{s5:Split[#1;#2;]}{s4:Wire{s2:tos1:x}}]")
    );
    assert_eq!(of(BTreeMap::from([((2, 1), ()), ((10, 1), ())])), of_form("{[#10;#1;]n[#2;#1;]n}"));
    assert_eq!(of(BTreeSet::from([2, 10])), of_form("[#10;#2;]"));
    assert_eq!(Fingerprint::of_bytes("abc"), of_form("b3:abc"));
}

#[test]
fn requests_that_differ_in_the_last_of_19_digits_have_different_fingerprints() {
    assert_ne!(of_json(r#"{"n":1234567890123456788}"#), of_json(r#"{"n":1234567890123456789}"#));
    assert_ne!(of(1234567890123456788u64), of(1234567890123456789u64));
    assert_ne!(of_json("0.10000000000000000000001"), of_json("0.10000000000000000000002"));
}

#[test]
fn a_request_type_that_gains_a_none_field_keeps_its_fingerprint() {
    #[derive(Serialize)]
    struct Old {
        cents: u32,
    }
    #[derive(Serialize)]
    struct New {
        cents: u32,
        coupon: Option<Option<u8>>,
    }
    #[derive(Serialize)]
    struct Flattened {
        #[serde(flatten)]
        new: New,
        note: Option<u8>,
    }
    let (old, new) = (of(Old { cents: 5 }), |coupon| New { cents: 5, coupon });
    assert_eq!(old, of(new(None)));
    assert_eq!(old, of(Flattened { new: new(None), note: None }));
    assert_ne!(old, of(new(Some(None))));
    assert_ne!(old, of(new(Some(Some(0)))));
}

#[test]
fn null_differs_from_a_missing_key() {
    assert_ne!(of_json(r#"{"a":null}"#), of_json("{}"));
    assert_ne!(of(json!({"a": null})), of(json!({})));
    assert_ne!(of(HashMap::from([("a", None::<u8>)])), of(json!({})));
}

#[test]
fn sets_and_maps_have_one_form_and_lists_keep_their_order() {
    #[derive(Serialize)]
    struct Marked(#[serde(serialize_with = "as_set")] Vec<u8>);
    let nested = || (0..20).map(|n| (n, (0..n).collect())).collect::<HashMap<u8, HashSet<u8>>>();
    assert_eq!(of(nested()), of(nested()));
    assert_eq!(of((0..50).collect::<HashSet<u8>>()), of((0..50).collect::<BTreeSet<u8>>()));
    assert_eq!(of(Marked(vec![1, 2])), of(Marked(vec![2, 1])));
    assert_ne!(of(vec![1, 2]), of(vec![2, 1]));
    let sets = [HashSet::from([1]), HashSet::from([2])];
    assert_ne!(of(vec![&sets[0], &sets[1]]), of(vec![&sets[1], &sets[0]]));
}

#[test]
fn fields_are_left_out_only_where_they_are_named() {
    let request = |n, deep| json!({"timestamp": n, "meta": {"nonce": n, "timestamp": deep}, "items": [{"nonce": n}], "a.b": n});
    let stable = Fingerprinter::new().ignore("timestamp").ignore("meta.nonce");
    let stable = stable.ignore("items.nonce").ignore_path(["a.b"]);
    let first = stable.of(&request(1, 0)).unwrap();
    assert_eq!(first, of_json(r#"{"meta": {"timestamp": 0}, "items": [{}]}"#));
    assert_eq!(first, stable.of_json(request(2, 0).to_string()).unwrap());
    assert_ne!(first, stable.of(&request(1, 1)).unwrap());
    assert_ne!(of(request(1, 0)), of(request(2, 0)));
}

#[test]
fn a_raw_value_counts_as_the_json_in_it() {
    let raw = serde_json::value::RawValue::from_string(r#"{ "b":1, "a":2 }"#.into()).unwrap();
    assert_eq!(of([raw]), of_json(r#"[{"a":2,"b":1}]"#));
}

#[test]
fn values_and_their_json_agree_and_different_values_differ() {
    let (mut rng, mut seen) = (StdRng::seed_from_u64(1), HashMap::new());
    for _ in 0..3000 {
        let value = random_json(&mut rng, 3);
        let fingerprint = of(&value);
        assert_eq!(fingerprint, of_json(&value.to_string()), "{value}");
        assert_eq!(fingerprint, of_json(&format!("{value:#}")), "{value}");
        assert_eq!(*seen.entry(fingerprint).or_insert(value.clone()), value);
    }
}

#[test]
fn damaged_json_is_refused_exactly_when_serde_json_refuses_it() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..20_000 {
        let mut text = random_json(&mut rng, 2).to_string().into_bytes();
        let (at, noise) = (rng.random_range(0..text.len()), b"\"\\{}[],:0-.e+ \nu\xff");
        match rng.random_range(0..3) {
            0 => text.truncate(at),
            1 => _ = text.remove(at),
            _ => text[at] = noise[rng.random_range(0..noise.len())],
        }
        let (ours, theirs) =
            (Fingerprint::of_json(&text), serde_json::from_slice::<serde_json::Value>(&text));
        let too_large_for_them =
            theirs.as_ref().is_err_and(|e| e.to_string().contains("out of range"));
        if ours != Err(KeyError::DuplicateField) && !too_large_for_them {
            assert_eq!(ours.is_ok(), theirs.is_ok(), "{}", text.escape_ascii());
        }
    }
}

#[test]
fn ambiguous_or_bottomless_requests_are_refused() {
    assert_eq!(Fingerprint::of_json(r#"{"a":1,"\u0061":2}"#), Err(KeyError::DuplicateField));
    assert_eq!(Fingerprint::of_json("[".repeat(1_000_000)), Err(KeyError::TooDeep));
    assert!(Fingerprint::of_json("[".repeat(128) + &"]".repeat(128)).is_ok());
    assert_eq!(
        Fingerprint::of(&(0..200).fold(json!(0), |inner, _| json!([inner]))),
        Err(KeyError::TooDeep)
    );
    assert_eq!(Fingerprint::of_json("[1] x"), Err(KeyError::Json { at: 4 }));
}
