//! The headers that staunch reads and writes.

use std::time::Duration;

use http::HeaderName;
#[cfg(feature = "server")]
pub(crate) use staunch_core::integrations::client::headers::grpc_error;
pub use staunch_core::integrations::client::headers::{REPLAYED, retry_after};
pub(crate) use staunch_core::integrations::client::headers::{digits, says};

/// Names one operation, so that a repeat of its request has no second effect.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// How long the caller will wait, in whole milliseconds.
pub const TIMEOUT_MS: HeaderName = HeaderName::from_static("x-timeout-ms");
/// How long a gRPC caller will wait.
pub const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

const GRPC_UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];

/// Reads a `grpc-timeout`: one to eight digits, then a unit.
pub fn parse_grpc_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, count) = value.split_last().filter(|(_, count)| count.len() <= 8)?;
    let (_, nanos) = GRPC_UNITS.iter().find(|(letter, _)| letter == unit)?;
    Some(Duration::from_nanos(*nanos) * digits(count)? as u32)
}

/// Writes a `grpc-timeout` in the finest unit that fits, rounded down.
pub fn grpc_timeout(timeout: Duration) -> String {
    let counts = GRPC_UNITS.map(|(unit, nanos)| (timeout.as_nanos() / u128::from(nanos), unit));
    let (count, unit) =
        counts.into_iter().find(|it| it.0 <= 99_999_999).unwrap_or((99_999_999, b'H'));
    format!("{count}{}", char::from(unit))
}

/// Reads an `Idempotency-Key`, bare or as a quoted string (RFC 9651).
///
/// # Errors
/// What is wrong with it.
pub fn parse_idempotency_key(value: &[u8]) -> Result<String, &'static str> {
    let value = value.trim_ascii();
    if !value.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return Err("the Idempotency-Key must be printable ASCII");
    }
    let key = match value {
        [b'"', quoted @ ..] => unquote(quoted).ok_or("the Idempotency-Key is badly quoted")?,
        bare => bare.iter().copied().map(char::from).collect(),
    };
    match key.len() {
        0 => Err("the Idempotency-Key is empty"),
        1..=255 => Ok(key),
        _ => Err("the Idempotency-Key is longer than 255 characters"),
    }
}

/// Reads what follows an opening quote.
fn unquote(quoted: &[u8]) -> Option<String> {
    let (mut bytes, mut text) = (quoted.iter(), String::new());
    loop {
        text.push(match *bytes.next()? {
            b'"' => return bytes.next().is_none().then_some(text),
            b'\\' => char::from(*bytes.next().filter(|byte| matches!(byte, b'"' | b'\\'))?),
            byte => char::from(byte),
        });
    }
}
