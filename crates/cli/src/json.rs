//! Stored values as JSON, whatever their type was.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

/// Unlike a plain `Value`, it reads bytes, wide integers, and keys that are not text.
#[derive(Clone, Debug, Serialize)]
pub struct Stored(pub Value);

impl Stored {
    pub fn or_null(stored: Option<Self>) -> Value {
        stored.map_or(Value::Null, |it| it.0)
    }
}

/// For an argument.
pub fn parse(text: &str) -> Result<Value, serde_json::Error> {
    serde_json::from_str(text)
}

impl<'de> Deserialize<'de> for Stored {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue).map(Self)
    }
}

struct AnyValue;

macro_rules! plain {
    ($($method:ident($type:ty) $convert:expr;)*) => {$(
        fn $method<E: Error>(self, value: $type) -> Result<Value, E> {
            Ok($convert(value))
        }
    )*};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    plain! {
        visit_bool(bool) Value::from;
        visit_i64(i64) Value::from;
        visit_u64(u64) Value::from;
        visit_f64(f64) Value::from;
        visit_str(&str) Value::from;
        visit_i128(i128) |it: i128| it.to_string().into();
        visit_u128(u128) |it: u128| it.to_string().into();
        visit_bytes(&[u8]) |bytes| str::from_utf8(bytes).map_or_else(|_| Value::from(bytes), Value::from);
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<Value, D::Error> {
        inner.deserialize_any(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .map(|item| item.map(|Stored(it)| it))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let field = |(Stored(key), Stored(value))| {
            (key.as_str().map_or_else(|| key.to_string(), Into::into), value)
        };
        std::iter::from_fn(|| fields.next_entry().transpose())
            .map(|entry| entry.map(field))
            .collect()
    }
}
