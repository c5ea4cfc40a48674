//! The stored format to values.

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Visitor,
    value::{BorrowedStrDeserializer, MapAccessDeserializer},
};

use super::{CodecError, tag};
use crate::fingerprint::MAX_DEPTH;

type Result<T> = std::result::Result<T, CodecError>;

/// Also says whether any part went through serde's buffer, as an untagged enum does.
pub(super) fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, bool)> {
    let Some((&tag::VERSION, rest)) = bytes.split_first() else {
        return Err(CodecError::new("it was stored by another codec, or by a later release"));
    };
    let mut reader = Reader { rest, depth: 0, was_buffered: false };
    let value = T::deserialize(&mut reader)?;
    if reader.rest.is_empty() { Ok((value, reader.was_buffered)) } else { Err(damaged()) }
}

#[cold]
fn damaged() -> CodecError {
    CodecError::new("the stored bytes are damaged, or do not fit its type")
}

struct Reader<'de> {
    rest: &'de [u8],
    depth: usize,
    was_buffered: bool,
}

impl<'de> Reader<'de> {
    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.rest.split_first_chunk().ok_or_else(damaged)?;
        self.rest = rest;
        Ok(*head)
    }

    #[inline]
    fn at(&self, tag: u8) -> bool {
        self.rest.first() == Some(&tag)
    }

    /// The value may have been optional when it was stored.
    #[inline]
    fn skip_some(&mut self) {
        while let [tag::SOME, rest @ ..] = self.rest {
            self.rest = rest;
        }
    }

    #[inline]
    fn varint(&mut self) -> Result<u128> {
        let mut value = 0;
        for shift in (0..128).step_by(7) {
            let [byte] = self.array()?;
            value |= u128::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(damaged())
    }

    #[inline]
    fn sized(&mut self) -> Result<&'de [u8]> {
        let length = usize::try_from(self.varint()?).map_err(|_| damaged())?;
        self.rest.split_off(..length).ok_or_else(damaged)
    }

    #[inline]
    fn string(&mut self) -> Result<&'de str> {
        str::from_utf8(self.sized()?).map_err(|_| damaged())
    }

    fn value<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let [tag] = self.array()?;
        match tag {
            tag::SMALL.. => visitor.visit_u64((tag - tag::SMALL).into()),
            tag::UNIT => visitor.visit_unit(),
            tag::FALSE => visitor.visit_bool(false),
            tag::TRUE => visitor.visit_bool(true),
            tag::NONE => visitor.visit_none(),
            tag::SOME => self.nested(|reader| visitor.visit_some(reader)),
            // serde's buffer for untagged and flattened types takes only 64 bits.
            tag::UNSIGNED => {
                let wide = self.varint()?;
                match u64::try_from(wide) {
                    Ok(value) => visitor.visit_u64(value),
                    Err(_) => visitor.visit_u128(wide),
                }
            }
            tag::NEGATIVE => {
                let wide = !(self.varint()? as i128);
                match i64::try_from(wide) {
                    Ok(value) => visitor.visit_i64(value),
                    Err(_) => visitor.visit_i128(wide),
                }
            }
            tag::F32 => visitor.visit_f32(f32::from_le_bytes(self.array()?)),
            tag::F64 => visitor.visit_f64(f64::from_le_bytes(self.array()?)),
            tag::STRING => visitor.visit_borrowed_str(self.string()?),
            tag::BYTES => visitor.visit_borrowed_bytes(self.sized()?),
            tag::LIST => self.until_end(|reader| visitor.visit_seq(reader)),
            tag::MAP => self.until_end(|reader| visitor.visit_map(reader)),
            _ => Err(damaged()),
        }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(damaged());
        }
        self.depth += 1;
        let value = read(self);
        self.depth -= 1;
        value
    }

    fn until_end<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = self.nested(read)?;
        if self.array()? == [tag::END] { Ok(value) } else { Err(damaged()) }
    }
}

/// The methods for types that are not optional.
macro_rules! required {
    ($($method:ident($($unused:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $unused,)* visitor: V) -> Result<V::Value> {
            self.skip_some();
            self.value(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Reader<'de> {
    type Error = CodecError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        // A JSON value asks for anything too, and holds no enum of the user's.
        self.was_buffered |= !std::any::type_name::<V>().starts_with("serde_json::");
        self.value(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.at(tag::NONE) || self.at(tag::SOME) {
            self.value(visitor)
        } else {
            // The field has become optional since it was stored.
            self.nested(|reader| visitor.visit_some(reader))
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        // serde_json's `RawValue` writes itself as a struct and asks for a newtype.
        if name == "$serde_json::private::RawValue" {
            self.value(visitor)
        } else {
            visitor.visit_newtype_struct(self)
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.skip_some();
        match self.array()? {
            [tag::STRING] => visitor.visit_enum(BorrowedStrDeserializer::new(self.string()?)),
            [tag::MAP] => self.until_end(|map| visitor.visit_enum(MapAccessDeserializer::new(map))),
            _ => Err(damaged()),
        }
    }

    required! {
        deserialize_bool() deserialize_f32() deserialize_f64() deserialize_char()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_unit() deserialize_unit_struct(&'static str) deserialize_identifier()
        deserialize_seq() deserialize_tuple(usize) deserialize_tuple_struct(&'static str, usize)
        deserialize_map() deserialize_struct(&'static str, &'static [&'static str])
    }

    serde::forward_to_deserialize_any! { ignored_any }
}

impl<'de> de::SeqAccess<'de> for Reader<'de> {
    type Error = CodecError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.at(tag::END) { Ok(None) } else { seed.deserialize(self).map(Some) }
    }
}

impl<'de> de::MapAccess<'de> for Reader<'de> {
    type Error = CodecError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(self)
    }
}
