//! Values to the stored format.

use std::any::type_name;

use serde::ser::{self, Serialize};

use super::{
    CodecError, tag,
    untagged::{NONE, Parts},
};
use crate::fingerprint::MAX_DEPTH;

type Result<T = ()> = std::result::Result<T, CodecError>;

pub(super) struct Writer {
    pub(super) bytes: Vec<u8>,
    /// A sum over the types met, in any order. It is not stored, so types may be renamed
    /// or widened. It tells apart variants of an untagged enum that write the same bytes.
    pub(super) types: u64,
    pub(super) parts: Option<Parts>,
    depth: usize,
}

pub(super) fn write<T: Serialize>(value: &T, capacity: usize, with_parts: bool) -> Result<Writer> {
    let (bytes, parts) = (Vec::with_capacity(capacity), with_parts.then(Parts::default));
    let mut writer = Writer { bytes, types: 0, parts, depth: 0 };
    writer.bytes.push(tag::VERSION);
    writer.part(value)?;
    Ok(writer)
}

impl Writer {
    #[inline]
    fn note_type(&mut self, name: &str) {
        let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.types = self.types.wrapping_add(name.bytes().fold(0xcbf2_9ce4_8422_2325, fnv));
    }

    #[inline]
    fn note_name(&mut self, name: &'static str) {
        self.note_type(name);
        if let Some(parts) = &mut self.parts {
            parts.set_name(name);
        }
    }

    #[inline]
    fn part<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        let (start, outer) = (self.bytes.len(), self.parts.as_mut().map(Parts::begin));
        value.serialize(&mut *self)?;
        if let Some((parts, outer)) = self.parts.as_mut().zip(outer) {
            parts.end(type_name::<T>(), start..self.bytes.len(), outer);
        }
        Ok(())
    }

    #[inline]
    fn unnamed_field<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.field("", value)
    }

    #[inline]
    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result {
        let start = self.bytes.len();
        self.part(value)?;
        if let Some(parts) = &mut self.parts {
            parts.add_field(name, start..self.bytes.len());
        }
        Ok(())
    }

    #[inline]
    fn put(&mut self, tag: u8, content: &[u8]) -> Result {
        self.bytes.push(tag);
        self.bytes.extend_from_slice(content);
        Ok(())
    }

    #[inline]
    fn varint(&mut self, tag: u8, mut value: u128) {
        self.bytes.push(tag);
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
    }

    #[inline]
    fn unsigned(&mut self, value: u128) {
        match u8::try_from(value).ok().and_then(|small| small.checked_add(tag::SMALL)) {
            Some(byte) => self.bytes.push(byte),
            None => self.varint(tag::UNSIGNED, value),
        }
    }

    #[inline]
    fn signed(&mut self, value: i128) {
        match u128::try_from(value) {
            Ok(value) => self.unsigned(value),
            Err(_) => self.varint(tag::NEGATIVE, !value as u128),
        }
    }

    #[inline]
    fn sized(&mut self, tag: u8, content: &[u8]) -> Result {
        self.varint(tag, content.len() as u128);
        self.bytes.extend_from_slice(content);
        Ok(())
    }

    #[inline]
    fn open(&mut self, tag: u8) -> Result<&mut Self> {
        if self.depth == MAX_DEPTH {
            return Err(CodecError(format!("it is nested more than {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        self.bytes.push(tag);
        Ok(self)
    }

    #[inline]
    fn close(&mut self, levels: usize) -> Result {
        self.depth -= levels;
        self.bytes.extend(std::iter::repeat_n(tag::END, levels));
        Ok(())
    }

    /// A variant with content is a map of one entry, which serde's own buffering understands.
    fn variant(&mut self, name: &str, variant: &str) -> Result<&mut Self> {
        self.note_type(name);
        self.open(tag::MAP)?.sized(tag::STRING, variant.as_bytes())?;
        Ok(self)
    }
}

macro_rules! integers {
    ($write:ident: $($method:ident $type:ty),*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result {
            self.note_type(stringify!($type));
            self.$write(value.into());
            Ok(())
        }
    )*};
}

impl ser::Serializer for &mut Writer {
    type Ok = ();
    type Error = CodecError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    integers!(signed: serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64);
    integers!(unsigned: serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64);
    integers!(signed: serialize_i128 i128);
    integers!(unsigned: serialize_u128 u128);

    fn serialize_bool(self, value: bool) -> Result {
        self.put(if value { tag::TRUE } else { tag::FALSE }, &[])
    }

    fn serialize_f32(self, value: f32) -> Result {
        self.note_type("f32");
        self.put(tag::F32, &value.to_le_bytes())
    }

    fn serialize_f64(self, value: f64) -> Result {
        self.note_type("f64");
        self.put(tag::F64, &value.to_le_bytes())
    }

    fn serialize_char(self, value: char) -> Result {
        self.note_type("char");
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result {
        self.sized(tag::STRING, text.as_bytes())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result {
        self.sized(tag::BYTES, bytes)
    }

    fn serialize_none(self) -> Result {
        self.note_name(NONE);
        self.put(tag::NONE, &[])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.note_type("Some");
        self.open(tag::SOME)?.part(value)?;
        self.depth -= 1;
        Ok(())
    }

    fn serialize_unit(self) -> Result {
        self.put(tag::UNIT, &[])
    }

    fn serialize_unit_struct(self, name: &'static str) -> Result {
        self.note_type(name);
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, name: &'static str, _: u32, variant: &'static str) -> Result {
        self.note_type(name);
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result {
        self.note_type(name);
        self.part(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result {
        self.variant(name, variant)?.part(value)?;
        self.close(1)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self> {
        self.open(tag::LIST)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result {
        // Nothing else tells two empty lists apart.
        self.note_type(type_name::<I>());
        self.open(tag::LIST)?;
        items.into_iter().try_for_each(|item| self.part(&item))?;
        self.close(1)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self> {
        self.serialize_tuple_struct("()", 0)
    }

    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<Self> {
        self.note_type(name);
        self.open(tag::LIST)
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Self> {
        self.variant(name, variant)?.open(tag::LIST)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self> {
        self.open(tag::MAP)
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        entries: I,
    ) -> Result {
        self.note_type(type_name::<I>());
        self.open(tag::MAP)?;
        entries
            .into_iter()
            .try_for_each(|(key, value)| self.part(&key).and_then(|()| self.part(&value)))?;
        self.close(1)
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Self> {
        self.note_name(name);
        self.open(tag::MAP)
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Self> {
        self.variant(name, variant)?.open(tag::MAP)
    }
}

macro_rules! members {
    ($trait:ident, closes $levels:literal, $($method:ident($($name:ident)?) = $write:expr),+) => {
        impl ser::$trait for &mut Writer {
            type Ok = ();
            type Error = CodecError;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result {
                $($name.serialize(&mut **self)?;)?
                $write(self, $($name,)? value)
            })+

            fn end(self) -> Result {
                self.close($levels)
            }
        }
    };
}

members!(SerializeSeq, closes 1, serialize_element() = Writer::part);
members!(SerializeTuple, closes 1, serialize_element() = Writer::unnamed_field);
members!(SerializeTupleStruct, closes 1, serialize_field() = Writer::part);
members!(SerializeTupleVariant, closes 2, serialize_field() = Writer::part);
members!(SerializeMap, closes 1, serialize_key() = Writer::part, serialize_value() = Writer::part);
members!(SerializeStruct, closes 1, serialize_field(name) = Writer::field);
members!(SerializeStructVariant, closes 2, serialize_field(name) = Writer::field);
