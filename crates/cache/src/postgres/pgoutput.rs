//! Reads the row messages of PostgreSQL's `pgoutput` plugin, protocol version 1.

use std::{borrow::Cow, cell::Cell, collections::HashMap, fmt};

use bytes::Buf;

use crate::Affected;

/// One version of a changed row: as it was before the change, or as it is after.
pub struct Row<'a> {
    table: &'a Table,
    fields: Vec<Field<'a>>,
    asked_in_vain: Cell<bool>,
}

#[derive(Clone)]
enum Field<'a> {
    Text(Cow<'a, str>),
    Null,
    /// The log does not hold it.
    Unknown,
}

struct Table {
    schema: String,
    name: String,
    /// Each column's name, and whether it is part of the replica identity.
    columns: Vec<(String, bool)>,
}

impl Row<'_> {
    /// The table's schema.
    pub fn schema(&self) -> &str {
        &self.table.schema
    }

    /// The table's name. For a partition, it is that of the partitioned table.
    pub fn table(&self) -> &str {
        &self.table.name
    }

    /// A column's value as text, or `None` for NULL.
    ///
    /// Of an old row the log holds only the primary key, unless the table has `REPLICA IDENTITY
    /// FULL`. Asking for any other column, or for one that does not exist, gives `None`, and the
    /// whole cache is then cleared, since the stale key is unknown.
    pub fn get(&self, column: &str) -> Option<&str> {
        let index = self.table.columns.iter().position(|(name, _)| name == column);
        match index.and_then(|index| self.fields.get(index)) {
            Some(Field::Text(text)) => return Some(text),
            Some(Field::Null) => {}
            Some(Field::Unknown) | None => self.asked_in_vain.set(true),
        }
        None
    }
}

impl fmt::Debug for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Row").field("table", &self.table.name).finish_non_exhaustive()
    }
}

/// Remembers the tables that the stream has described.
#[derive(Default)]
pub(super) struct Decoder {
    tables: HashMap<u32, Table>,
    just_described: Option<u32>,
}

/// Gives the decoder each of `messages`.
pub fn decode_for_fuzzing<'a>(messages: impl Iterator<Item = &'a [u8]>) {
    let mut decoder = Decoder::default();
    for message in messages {
        decoder
            .affected(message, &mut |row| row.get("id").map_or(Affected::nothing(), Affected::key));
    }
}

impl Decoder {
    /// The table that the last message described, if it did.
    pub fn just_described(&mut self) -> Option<u32> {
        self.just_described.take()
    }

    pub fn rename(&mut self, table: u32, (schema, name): (String, String)) {
        self.tables.entry(table).and_modify(|table| (table.schema, table.name) = (schema, name));
    }

    /// What a message affects, or `None` if that cannot be known.
    pub fn affected(
        &mut self,
        mut message: &[u8],
        keys: &mut impl FnMut(&Row<'_>) -> Affected,
    ) -> Option<Affected> {
        let input = &mut message;
        let kind = input.try_get_u8().ok()?;
        match kind {
            b'I' | b'U' | b'D' => {}
            b'T' => return Some(Affected::All),
            b'R' => {
                let oid = *self.just_described.insert(input.try_get_u32().ok()?);
                self.tables.insert(oid, table(input)?);
                return Some(Affected::nothing());
            }
            _ => return Some(Affected::nothing()),
        }
        let table = self.tables.get(&input.try_get_u32().ok()?)?;
        let (mut old, mut new) = (None, None);
        while let Ok(marker) = input.try_get_u8() {
            *(if marker == b'N' { &mut new } else { &mut old }) = Some(tuple(input)?);
        }
        if kind == b'U' && old.is_none() {
            // The identity did not change, so the new row has it.
            old = new.clone();
        }
        for (index, field) in old.iter_mut().flatten().enumerate() {
            if !table.columns.get(index)?.1 {
                *field = Field::Unknown;
            } else if let Some(unchanged @ Field::Unknown) =
                new.as_mut().and_then(|new| new.get_mut(index))
            {
                *unchanged = field.clone();
            }
        }
        let mut stale = Affected::nothing();
        for fields in old.into_iter().chain(new) {
            let row = Row { table, fields, asked_in_vain: Cell::new(false) };
            stale.add(keys(&row));
            if row.asked_in_vain.get() {
                return None;
            }
        }
        if let Affected::Keys(keys) = &mut stale {
            keys.dedup();
        }
        Some(stale)
    }
}

fn table(input: &mut &[u8]) -> Option<Table> {
    let (schema, name, _identity) = (text(input)?, text(input)?, input.try_get_u8().ok()?);
    let columns = (0..input.try_get_u16().ok()?).map(|_| {
        let (flags, name, _type) =
            (input.try_get_u8().ok()?, text(input)?, input.try_get_u64().ok()?);
        Some((name, flags & 1 == 1))
    });
    Some(Table { schema, name, columns: columns.collect::<Option<_>>()? })
}

fn text(input: &mut &[u8]) -> Option<String> {
    let text = std::ffi::CStr::from_bytes_until_nul(input).ok()?;
    input.advance(text.count_bytes() + 1);
    Some(text.to_string_lossy().into_owned())
}

fn tuple<'a>(input: &mut &'a [u8]) -> Option<Vec<Field<'a>>> {
    let fields = (0..input.try_get_u16().ok()?).map(|_| match input.try_get_u8().ok()? {
        b'n' => Some(Field::Null),
        b'u' => Some(Field::Unknown),
        b't' => {
            let length = input.try_get_u32().ok()? as usize;
            Some(Field::Text(String::from_utf8_lossy(input.split_off(..length)?)))
        }
        _ => None,
    });
    fields.collect()
}
