//! What goes into a portable statement, and what comes out.

use std::time::Duration;

use sqlx::{ColumnIndex, Decode, Type, ValueRef};

use crate::StoreError;

/// An argument or a result.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// NULL.
    Null,
    /// A number. A time is microseconds since 1970.
    Int(i64),
    /// Bytes. Text is read back as these too.
    Bytes(Vec<u8>),
    /// Text, which is compared byte by byte.
    Text(String),
    /// The time so many microseconds from now, by the server's clock.
    FromNow(i64),
    /// Values with commas between them. A list inside a list is put in parentheses.
    List(Vec<Value>),
}

impl Value {
    /// The time this long from now, and at most a thousand years.
    pub fn after(time: Duration) -> Self {
        Self::FromNow(micros(time))
    }

    /// A random number, never 0, by which a write can be recognised afterwards.
    pub fn new_stamp() -> i64 {
        rand::random::<i64>() | 1
    }

    /// A list, which must not be empty.
    pub fn list(items: impl IntoIterator<Item: Into<Self>>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    /// The text in each row's first column, as a list. `None` if there are no rows.
    pub fn ids(rows: &[Row]) -> Result<Option<Self>, StoreError> {
        let ids: Vec<_> = rows.iter().map(|row| row.text(0)).collect::<Result<_, _>>()?;
        Ok((!ids.is_empty()).then(|| Self::list(ids)))
    }
}

fn micros(time: Duration) -> i64 {
    time.min(Duration::from_secs(1000 * 365 * 86_400)).as_micros() as i64
}

macro_rules! values {
    ($($type:ty: |$it:ident| $value:expr;)*) => {$(
        impl From<$type> for Value {
            fn from($it: $type) -> Self {
                $value
            }
        }
    )*};
}

values! {
    i64: |it| Self::Int(it);
    u32: |it| Self::Int(it.into());
    bool: |it| Self::Int(it.into());
    Duration: |it| Self::Int(micros(it));
    &[u8]: |it| Self::Bytes(it.into());
    &str: |it| Self::Text(it.into());
    crate::lease::Owner: |it| Self::Bytes(it.0.into());
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// A row. Each reader fails with [`StoreError::Unreadable`] if the column is of another kind.
#[derive(Clone, Debug)]
pub struct Row(Vec<Value>);

impl Row {
    pub(super) fn of<R: sqlx::Row>(row: &R) -> sqlx::Result<Self>
    where
        usize: ColumnIndex<R>,
        i64: Type<R::Database> + for<'r> Decode<'r, R::Database>,
        Vec<u8>: for<'r> Decode<'r, R::Database>,
    {
        let value = |column| match row.try_get_raw(column)? {
            raw if raw.is_null() => Ok(Value::Null),
            raw if i64::compatible(&raw.type_info()) => {
                row.try_get_unchecked(column).map(Value::Int)
            }
            _ => row.try_get_unchecked(column).map(Value::Bytes),
        };
        (0..row.len()).map(value).collect::<Result<_, _>>().map(Self)
    }

    /// How many columns it has.
    pub fn width(&self) -> usize {
        self.0.len()
    }

    /// A number.
    pub fn int(&self, column: usize) -> Result<i64, StoreError> {
        let Some(Value::Int(number)) = self.0.get(column) else {
            return Err(StoreError::Unreadable);
        };
        Ok(*number)
    }

    /// A time, as how long after 1970 it is.
    pub fn time(&self, column: usize) -> Result<Duration, StoreError> {
        Ok(Duration::from_micros(self.int(column)?.try_into().unwrap_or(0)))
    }

    /// Bytes.
    pub fn bytes(&self, column: usize) -> Result<&[u8], StoreError> {
        let Some(Value::Bytes(bytes)) = self.0.get(column) else {
            return Err(StoreError::Unreadable);
        };
        Ok(bytes)
    }

    /// So many bytes.
    pub fn array<const N: usize>(&self, column: usize) -> Result<[u8; N], StoreError> {
        self.bytes(column)?.try_into().map_err(|_| StoreError::Unreadable)
    }

    /// Text.
    pub fn text(&self, column: usize) -> Result<&str, StoreError> {
        str::from_utf8(self.bytes(column)?).map_err(|_| StoreError::Unreadable)
    }

    /// What `read` makes of a column, unless it is NULL.
    pub fn optional<'a, T>(
        &'a self,
        column: usize,
        read: impl FnOnce(&'a Self, usize) -> Result<T, StoreError>,
    ) -> Result<Option<T>, StoreError> {
        (self.0.get(column) != Some(&Value::Null)).then(|| read(self, column)).transpose()
    }
}
