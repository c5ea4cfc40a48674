use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use staunch::http::headers::*;

fn wait(value: &[u8], date: Option<&'static str>) -> Option<u64> {
    let mut headers = HeaderMap::new();
    headers.insert("retry-after", HeaderValue::from_bytes(value).ok()?);
    headers.extend(date.map(|date| (http::header::DATE, HeaderValue::from_static(date))));
    retry_after(&headers).map(|wait| wait.as_secs())
}

#[test]
fn retry_after_is_seconds_or_a_date_in_any_form() {
    for (value, seconds) in [
        ("0", 0),
        ("10.0", 10),
        ("1.001", 2),
        ("1000", 1000),
        (" 42\t", 42),
        ("99999999999999999999999", u64::MAX),
    ] {
        assert_eq!(wait(value.as_bytes(), None), Some(seconds));
    }
    for value in ["-1", "+1", "1.", "1.x", "", "1 2", "Sat, 32 Dec 2033 08:00:00 GMT"] {
        assert_eq!(wait(value.as_bytes(), None), None, "{value}");
    }
    for value in [
        "Sun, 06 Nov 1994 08:49:37 GMT",
        "Sunday, 06-Nov-94 08:49:37 GMT",
        "Sun Nov  6 08:49:37 1994",
    ] {
        assert_eq!(wait(value.as_bytes(), Some("Sun, 06 Nov 1994 08:49:00 GMT")), Some(37));
        assert_eq!(wait(value.as_bytes(), None), Some(0));
    }
    assert!(wait(b"Fri, 31 Dec 9999 23:59:59 GMT", None) > Some(1 << 32));
}

#[test]
fn grpc_timeout_is_up_to_eight_digits_and_a_unit() {
    for (value, nanos) in
        [("00000001n", 1), ("0S", 0), ("3H", 3 * 3_600_000_000_000), ("7m", 7_000_000)]
    {
        assert_eq!(parse_grpc_timeout(value.as_bytes()), Some(Duration::from_nanos(nanos)));
    }
    for value in ["-1S", "+1S", "1234s", "1234", "123456789S", "S", ""] {
        assert_eq!(parse_grpc_timeout(value.as_bytes()), None, "{value}");
    }
    assert_eq!(grpc_timeout(Duration::from_millis(1500)), "1500000u");
    assert_eq!(grpc_timeout(Duration::MAX), "99999999H");
}

#[test]
fn a_key_is_bare_or_quoted_and_up_to_255_characters() {
    let long = "k".repeat(255);
    for (value, key) in
        [("abc", "abc"), (" \"abc\" ", "abc"), (r#""a\"b\\""#, r#"a"b\"#), (&long, &long)]
    {
        assert_eq!(parse_idempotency_key(value.as_bytes()).unwrap(), key);
    }
    for (value, expected) in [
        ("", "is empty"),
        ("\"\"", "is empty"),
        ("\"abc", "is badly"),
        ("\"a\"b", "is badly"),
        (r#""a\n""#, "is badly"),
        ("é", "must be printable"),
        (&(long + "k"), "is longer"),
    ] {
        let why = parse_idempotency_key(value.as_bytes()).unwrap_err();
        assert!(why.starts_with(&format!("the Idempotency-Key {expected}")), "{value}: {why}");
    }
}

#[test]
fn mutated_headers_never_panic_and_what_is_read_can_be_written_back() {
    let seeds = [
        "12345678S",
        "99999999H",
        "42",
        r#""a\"b\\c""#,
        "Sunday, 06-Nov-94 08:49:37 GMT",
        "Sun Nov  6 08:49:37 1994",
    ];
    let (mut rng, mut accepted) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..100_000 {
        let mut value = seeds.choose(&mut rng).unwrap().as_bytes().to_vec();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..=value.len());
            let byte =
                if rng.random() { rng.random() } else { *b"09 \"\\nHS-".choose(&mut rng).unwrap() };
            value.splice(
                at..value.len().min(at + rng.random_range(0..2)),
                rng.random::<bool>().then_some(byte),
            );
        }
        wait(&value, None);
        if let Some(timeout) = parse_grpc_timeout(&value) {
            assert_eq!(parse_grpc_timeout(grpc_timeout(timeout).as_bytes()), Some(timeout));
            accepted += 1;
        }
        if let Ok(key) = parse_idempotency_key(&value) {
            let quoted = format!("\"{}\"", key.replace('\\', r"\\").replace('"', "\\\""));
            assert_eq!(parse_idempotency_key(quoted.as_bytes()), Ok(key));
        }
    }
    assert!(accepted > 1000);
}
