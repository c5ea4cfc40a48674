//! No header makes a parser panic, and what is read can be written and read again.
#![no_main]

use http::{HeaderMap, HeaderValue, header::RETRY_AFTER};
use staunch::http::headers::*;

libfuzzer_sys::fuzz_target!(|value: &[u8]| {
    if let Ok(value) = HeaderValue::from_bytes(value) {
        retry_after(&HeaderMap::from_iter([(RETRY_AFTER, value)]));
    }
    if let Some(timeout) = parse_grpc_timeout(value) {
        assert_eq!(parse_grpc_timeout(grpc_timeout(timeout).as_bytes()), Some(timeout));
    }
    if let Ok(key) = parse_idempotency_key(value) {
        let quoted = format!("\"{}\"", key.replace('\\', r"\\").replace('"', "\\\""));
        assert_eq!(parse_idempotency_key(quoted.as_bytes()), Ok(key));
    }
});
