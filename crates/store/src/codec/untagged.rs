//! Finding untagged enums that have a variant which can never be read back.
//!
//! In `enum Who { Email(String), Phone(String) }` both variants write the same thing, and the first
//! reads it. serde does not tell a serializer which variant it was given. But it tries the variants
//! in turn when it reads, and each says what it expected when it fails. So a part of the value is
//! replaced with something that nothing accepts, and the enum is ambiguous if two variants expected
//! the same. Each type, with each set of fields, is tried once in a process.

use std::{any::type_name, cell::RefCell, collections::BTreeMap, ops::Range};

use parking_lot::RwLock;
use serde::de::{DeserializeOwned, Expected, Unexpected};

use super::{read::read, tag};

/// Bytes that are not text.
const UNREADABLE: &[u8] = &[tag::BYTES, 1, 0xff];
/// Other such bytes, whose refusals do not count.
const OBSTACLE: &[u8] = &[tag::BYTES, 1, 0xfe];
/// Text that no type which checks its text would take.
const NONSENSE: &[u8] = &[tag::STRING, 2, 0, b'?'];
/// How far into lists and maps two variants are followed.
const DEEPEST: usize = 4;

/// Where the parts of a value lie in its stored bytes. It keeps the first part of each kind.
#[derive(Default)]
pub(super) struct Parts {
    found: Vec<Part>,
    /// Of the part that is being written.
    fields: Vec<Field>,
}

struct Part {
    type_name: &'static str,
    bytes: Range<usize>,
    fields: Vec<Field>,
}

/// Its name, which is empty in a tuple, and where its value lies.
pub(super) type Field = (&'static str, Range<usize>);

impl Parts {
    /// Returns the fields of the part around this one, to be given to [`end`](Self::end).
    pub(super) fn begin(&mut self) -> Vec<Field> {
        std::mem::take(&mut self.fields)
    }

    pub(super) fn add_field(&mut self, name: &'static str, bytes: Range<usize>) {
        self.fields.push((name, bytes));
    }

    pub(super) fn end(&mut self, type_name: &'static str, bytes: Range<usize>, outer: Vec<Field>) {
        let part = Part { type_name, bytes, fields: std::mem::replace(&mut self.fields, outer) };
        let is_alike = |it: &Part| it.type_name == type_name && it.names().eq(part.names());
        if !self.found.iter().rev().any(is_alike) {
            self.found.push(part);
        }
    }

    /// Whether any part of a stored `T` is an untagged enum with two variants that read it.
    pub(super) fn any_is_ambiguous<T: DeserializeOwned>(&self, stored: &[u8]) -> bool {
        /// Optional fields make many sets of names, so there has to be a limit.
        const MOST_VERDICTS: usize = 10_000;
        static VERDICTS: RwLock<BTreeMap<Vec<&str>, bool>> = RwLock::new(BTreeMap::new());
        self.found.iter().any(|part| {
            let kind = [part.type_name, type_name::<T>()].into_iter().chain(part.names()).collect();
            if let Some(verdict) = VERDICTS.read().get(&kind) {
                return *verdict;
            }
            let read = |bytes: &[u8]| drop(read::<T>(bytes));
            let verdict = Trials { stored, part, read }.find_twins();
            if let Some(mut all) = Some(VERDICTS.write()).filter(|all| all.len() < MOST_VERDICTS) {
                all.insert(kind, verdict);
            }
            verdict
        })
    }
}

impl Part {
    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.fields.iter().map(|(name, _)| *name)
    }
}

/// Why a type refused what it was given.
#[derive(PartialEq)]
enum Refusal {
    /// It met [`UNREADABLE`], and expected this.
    Expected(String),
    /// No variant of the untagged enum with this name fitted.
    NoVariant(String),
    Missing(&'static str),
    UnknownField {
        known: usize,
    },
    BadValue,
    BadShape,
}

thread_local! {
    /// `Some` during a trial.
    static REFUSALS: RefCell<Option<Vec<Refusal>>> = const { RefCell::new(None) };
}

fn note(refusal: impl FnOnce() -> Refusal) {
    if REFUSALS.with_borrow(Option::is_some) {
        let refusal = refusal();
        REFUSALS.with_borrow_mut(|all| all.get_or_insert_default().push(refusal));
    }
}

pub(super) fn note_message(message: &dyn std::fmt::Display) {
    const NO_VARIANT: &str = "data did not match any variant of untagged enum ";
    note(|| match message.to_string().strip_prefix(NO_VARIANT) {
        Some(name) => Refusal::NoVariant(name.to_owned()),
        None => Refusal::BadValue,
    });
}

pub(super) fn note_unexpected(met: Unexpected<'_>, expected: &dyn Expected) {
    note(|| match met {
        Unexpected::Bytes([0xff]) => Refusal::Expected(expected.to_string()),
        _ => Refusal::BadShape,
    });
}

pub(super) fn note_missing(field: &'static str) {
    note(|| Refusal::Missing(field));
}

pub(super) fn note_unknown_field(known: usize) {
    note(|| Refusal::UnknownField { known });
}

/// Reads a value again and again, with one part of it changed.
struct Trials<'a> {
    stored: &'a [u8],
    part: &'a Part,
    read: fn(&[u8]),
}

impl Trials<'_> {
    fn find_twins(&self) -> bool {
        let Range { start, end } = self.part.bytes;
        let (before, after) = (&self.stored[..start], &self.stored[end..]);
        let refusals = self.refusals(&[before, UNREADABLE, after]);
        refusals.iter().any(|it| self.is_end_of_variants(it))
            && (self.are_twins_between(before, after, DEEPEST)
                || (!self.part.fields.is_empty() && self.have_twin_fields()))
    }

    /// Whether two variants have all of this part's fields, and need no other.
    fn have_twin_fields(&self) -> bool {
        let (head, rest) = self.stored.split_at(self.part.bytes.start + 1);
        let mut obstacles = Vec::new();
        if head.ends_with(&[tag::MAP]) {
            let refusals = self.refusals(&[head, NONSENSE, OBSTACLE, rest]);
            // Variants that deny unknown fields have just said how many they have.
            let only_these = Refusal::UnknownField { known: self.part.fields.len() };
            if refusals.iter().filter(|it| **it == only_these).count() == 1 {
                return false;
            }
            // Those that need more fields must fail before they reach the trial value.
            for refusal in refusals {
                if let Refusal::Missing(name) = refusal
                    && self.part.names().all(|own| own != name)
                    && let Ok(length @ ..0x80) = u8::try_from(name.len())
                {
                    obstacles.extend([&[tag::STRING, length], name.as_bytes(), OBSTACLE].concat());
                }
            }
        } else if self.refusals(&[self.stored]).contains(&Refusal::BadValue) {
            // A longer tuple, which also has these fields, found too few.
            return false;
        }
        self.part.fields.iter().all(|(_, bytes)| {
            let before = [head, &obstacles, &self.stored[head.len()..bytes.start]].concat();
            self.are_twins_between(&before, &self.stored[bytes.end..], DEEPEST)
        })
    }

    /// Whether two variants expect the same thing in the place between `before` and `after`.
    fn are_twins_between(&self, before: &[u8], after: &[u8], depth: usize) -> bool {
        let inside = |open: &[u8]| {
            let (before, after) = ([before, open].concat(), [&[tag::END], after].concat());
            depth > 0 && self.are_twins_between(&before, &after, depth - 1)
        };
        let refusals = self.refusals(&[before, UNREADABLE, after]);
        let variants = refusals.iter().position(|it| self.is_end_of_variants(it));
        let expected: Vec<_> = refusals[..variants.unwrap_or(refusals.len())]
            .iter()
            .map(Refusal::expectation)
            .collect();
        expected.iter().enumerate().any(|(index, text)| match *text {
            _ if !expected[index + 1..].contains(text) => false,
            Some("a sequence") => inside(&[tag::LIST]),
            Some("a map") => inside(&[tag::MAP, tag::STRING, 0]),
            // A variant that checks its text leaves other text to the next.
            Some("a string") => {
                self.refusals(&[before, NONSENSE, after]).get(index) != Some(&Refusal::BadValue)
            }
            // Every tagged enum says this. Their names tell them apart when they write.
            Some("string or map") | None => false,
            Some(_) => true,
        })
    }

    fn is_end_of_variants(&self, refusal: &Refusal) -> bool {
        let mut words = self.part.type_name.split(|it: char| !it.is_alphanumeric() && it != '_');
        matches!(refusal, Refusal::NoVariant(name) if words.any(|word| word == name))
    }

    fn refusals(&self, pieces: &[&[u8]]) -> Vec<Refusal> {
        REFUSALS.set(Some(Vec::new()));
        (self.read)(&pieces.concat());
        REFUSALS.take().unwrap_or_default()
    }
}

impl Refusal {
    fn expectation(&self) -> Option<&str> {
        let Self::Expected(text) = self else { return None };
        // The rest is the variant's name, which it does not write.
        Some(if text.starts_with("unit variant") { "unit variant" } else { text })
    }
}
