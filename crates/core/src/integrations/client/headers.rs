//! The headers that tell a client whether to ask again, and when.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, header};

/// `true` on a response that was stored earlier.
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// Sent by Azure's and OpenAI's servers, in place of `Retry-After` or beside it.
const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");

/// The wait that `retry-after-ms` asks for, or else `Retry-After`, in seconds or as a date in any of
/// HTTP's three forms. A fraction is rounded up. A date counts from the response's own `Date`, if
/// it has one, since clocks differ.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    if let Some(millis) = headers.get(RETRY_AFTER_MS).and_then(rounded_up) {
        return Some(Duration::from_millis(millis));
    }
    let date = |value: &HeaderValue| httpdate::parse_http_date(value.to_str().ok()?).ok();
    let value = headers.get(header::RETRY_AFTER)?;
    rounded_up(value).map(Duration::from_secs).or_else(|| {
        let now = headers.get(header::DATE).and_then(date).unwrap_or_else(SystemTime::now);
        Some(date(value)?.duration_since(now).unwrap_or_default())
    })
}

/// A number with no sign, and perhaps a fraction.
fn rounded_up(value: &HeaderValue) -> Option<u64> {
    let text = value.to_str().ok()?.trim_ascii();
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    Some(digits(whole.as_bytes())?.saturating_add(digits(fraction.as_bytes())?.min(1)))
}

/// Whether the header `name` is there, and says `word`.
pub fn says(headers: &HeaderMap, name: impl header::AsHeaderName, word: &str) -> bool {
    headers.get(name).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(word.as_bytes()))
}

/// The code of a gRPC error, if these headers or trailers hold one.
pub fn grpc_error(headers: &HeaderMap) -> Option<u64> {
    digits(headers.get("grpc-status")?.as_bytes()).filter(|code| *code != 0)
}

/// A number with no sign, point or blank. One that is too large saturates.
pub fn digits(text: &[u8]) -> Option<u64> {
    let digit = |number: u64, byte: &u8| {
        Some(number.saturating_mul(10).saturating_add(char::from(*byte).to_digit(10)?.into()))
    };
    text.iter().try_fold(0, digit).filter(|_| !text.is_empty())
}
