//! Any `Serialize` value to canonical form. Enums take the shape that they have in JSON.

use serde::ser::{self, Serialize};

use super::{
    KeyError,
    form::{Form, Ignored, Open},
    json,
};

pub(super) const SET_MARK: &str = "$staunch::Set";

type Result<T = ()> = std::result::Result<T, KeyError>;

pub(super) fn write<T: Serialize + ?Sized>(
    value: &T,
    form: &mut Form,
    ignored: &Ignored,
) -> Result {
    value.serialize(Writer { form, ignored: Some(ignored), role: Role::Plain })
}

impl ser::Error for KeyError {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self::Serialize(message.to_string())
    }
}

/// What the surroundings say about the value being written.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Plain,
    /// A struct's field: `None` writes nothing.
    Field,
    /// A sequence in no order.
    Set,
    /// A string of JSON text, which is how serde_json hands over raw values and exact numbers.
    Json,
}

/// serde shows a set as a sequence. Only the collection's type gives it away.
fn is_set<Collection>() -> bool {
    let name = std::any::type_name::<Collection>();
    let path = name.split_once('<').map_or(name, |(path, _)| path);
    ["HashSet", "BTreeSet", "IndexSet", "BinaryHeap"].iter().any(|set| path.ends_with(set))
}

struct Writer<'a> {
    form: &'a mut Form,
    ignored: Option<&'a Ignored>,
    role: Role,
}

impl<'a> Writer<'a> {
    fn list(self) -> Result<Members<'a>> {
        let role = if self.role == Role::Set { Role::Set } else { Role::Plain };
        let open = self.form.open_list()?;
        Ok(self.members(Some(open), role))
    }

    fn map(self, role: Role) -> Result<Members<'a>> {
        let open = self.form.open_map()?;
        Ok(self.members(Some(open), role))
    }

    fn members(self, open: Option<Open>, role: Role) -> Members<'a> {
        Members { form: self.form, ignored: self.ignored, role, open, variant: None, key_start: 0 }
    }

    /// Opens `{variant: ` around the members that `open` begins.
    fn variant(
        self,
        name: &str,
        open: impl FnOnce(Self) -> Result<Members<'a>>,
    ) -> Result<Members<'a>> {
        let variant = self.form.open_map()?;
        let start = self.form.position();
        self.form.string(name);
        let ignored = self.form.ignored_under(start, self.ignored);
        let members = open(Writer { form: self.form, ignored, role: Role::Plain })?;
        Ok(Members { variant: Some(variant), ..members })
    }
}

macro_rules! integers {
    ($($method:ident $type:ty),*) => {$(
        fn $method(self, value: $type) -> Result {
            self.form.integer(value);
            Ok(())
        }
    )*};
}

impl<'a> ser::Serializer for Writer<'a> {
    type Ok = ();
    type Error = KeyError;
    type SerializeSeq = Members<'a>;
    type SerializeTuple = Members<'a>;
    type SerializeTupleStruct = Members<'a>;
    type SerializeTupleVariant = Members<'a>;
    type SerializeMap = Members<'a>;
    type SerializeStruct = Members<'a>;
    type SerializeStructVariant = Members<'a>;

    integers!(serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64);
    integers!(serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64);
    integers!(serialize_i128 i128, serialize_u128 u128);

    fn serialize_bool(self, value: bool) -> Result {
        self.form.boolean(value);
        Ok(())
    }

    fn serialize_f32(self, value: f32) -> Result {
        self.form.number(zmij::Buffer::new().format(value).as_bytes());
        Ok(())
    }

    fn serialize_f64(self, value: f64) -> Result {
        self.form.number(zmij::Buffer::new().format(value).as_bytes());
        Ok(())
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result {
        if self.role == Role::Json {
            return json::write(text.as_bytes(), self.form, self.ignored);
        }
        self.form.string(text);
        Ok(())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result {
        self.form.binary(bytes);
        Ok(())
    }

    fn serialize_none(self) -> Result {
        if self.role == Role::Field { Ok(()) } else { self.serialize_unit() }
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        let role = if self.role == Role::Field { Role::Plain } else { self.role };
        value.serialize(Writer { role, ..self })
    }

    fn serialize_unit(self) -> Result {
        self.form.null();
        Ok(())
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result {
        let role = if name == SET_MARK { Role::Set } else { self.role };
        value.serialize(Writer { role, ..self })
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result {
        let mut map = self.map(Role::Plain)?;
        map.field(variant, value)?;
        map.end_map()
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result {
        let role = if is_set::<I>() { Role::Set } else { self.role };
        let mut list = Writer { role, ..self }.list()?;
        items.into_iter().try_for_each(|item| list.element(&item))?;
        list.end_list()
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Members<'a>> {
        self.list()
    }

    fn serialize_tuple(self, _: usize) -> Result<Members<'a>> {
        self.list()
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Members<'a>> {
        self.list()
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Members<'a>> {
        self.variant(variant, Writer::list)
    }

    fn serialize_map(self, length: Option<usize>) -> Result<Members<'a>> {
        // A struct with a flattened field arrives as a map of unknown length.
        self.map(if length.is_none() { Role::Field } else { Role::Plain })
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Members<'a>> {
        match name {
            "$serde_json::private::Number" | "$serde_json::private::RawValue" => {
                Ok(self.members(None, Role::Json))
            }
            _ => self.map(Role::Field),
        }
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Members<'a>> {
        self.variant(variant, |writer| writer.map(Role::Field))
    }
}

/// The inside of a list or map.
struct Members<'a> {
    form: &'a mut Form,
    ignored: Option<&'a Ignored>,
    role: Role,
    /// `None` for serde_json's wrappers, which leave no trace.
    open: Option<Open>,
    variant: Option<Open>,
    key_start: usize,
}

impl Members<'_> {
    fn element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        let start = self.form.position();
        value.serialize(Writer { form: self.form, ignored: self.ignored, role: Role::Plain })?;
        if self.role == Role::Set {
            self.form.member(start, self.form.position());
        }
        Ok(())
    }

    fn key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
        self.key_start = self.form.position();
        key.serialize(Writer { form: self.form, ignored: None, role: Role::Plain })
    }

    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        let key_end = self.form.position();
        let ignored = self.form.ignored_under(self.key_start, self.ignored);
        if !ignored.is_some_and(Ignored::is_whole) {
            value.serialize(Writer { form: self.form, ignored, role: self.role })?;
        }
        if self.form.position() == key_end {
            self.form.truncate(self.key_start);
        } else {
            self.form.member(self.key_start, key_end);
        }
        Ok(())
    }

    fn field<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result {
        if self.role == Role::Json {
            return value.serialize(Writer {
                form: self.form,
                ignored: self.ignored,
                role: self.role,
            });
        }
        self.key(name)?;
        self.value(value)
    }

    fn end_list(self) -> Result {
        self.open.into_iter().for_each(|open| self.form.close_list(open));
        self.variant.map_or(Ok(()), |open| self.form.close_map(open))
    }

    fn end_map(self) -> Result {
        self.open.into_iter().chain(self.variant).try_for_each(|open| self.form.close_map(open))
    }
}

macro_rules! members {
    ($trait:ident, $end:ident, $($method:ident($($name:ident)?) => $ours:ident),+) => {
        impl ser::$trait for Members<'_> {
            type Ok = ();
            type Error = KeyError;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result {
                self.$ours($($name,)? value)
            })+

            fn end(self) -> Result {
                self.$end()
            }
        }
    };
}

members!(SerializeSeq, end_list, serialize_element() => element);
members!(SerializeTuple, end_list, serialize_element() => element);
members!(SerializeTupleStruct, end_list, serialize_field() => element);
members!(SerializeTupleVariant, end_list, serialize_field() => element);
members!(SerializeMap, end_map, serialize_key() => key, serialize_value() => value);
members!(SerializeStruct, end_map, serialize_field(name) => field);
members!(SerializeStructVariant, end_map, serialize_field(name) => field);
