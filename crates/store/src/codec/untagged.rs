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
    shape: Shape,
}

struct Part {
    type_name: &'static str,
    bytes: Range<usize>,
    shape: Shape,
}

#[derive(Default)]
pub(super) struct Shape {
    /// The name that it gave for itself, if it is a struct, or [`NONE`].
    name: &'static str,
    fields: Vec<Field>,
}

pub(super) const NONE: &str = "None";

/// Its name, which is empty in a tuple, and where its value lies.
pub(super) type Field = (&'static str, Range<usize>);

impl Parts {
    /// Returns the shape of the part around this one, to be given to [`end`](Self::end).
    pub(super) fn begin(&mut self) -> Shape {
        std::mem::take(&mut self.shape)
    }

    pub(super) fn set_name(&mut self, name: &'static str) {
        self.shape.name = name;
    }

    pub(super) fn add_field(&mut self, name: &'static str, bytes: Range<usize>) {
        self.shape.fields.push((name, bytes));
    }

    pub(super) fn end(&mut self, type_name: &'static str, bytes: Range<usize>, outer: Shape) {
        let part = Part { type_name, bytes, shape: std::mem::replace(&mut self.shape, outer) };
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
            let place = if part.bytes.len() == stored.len() - 1 { "whole" } else { "part" };
            let kind =
                [part.type_name, type_name::<T>(), place].into_iter().chain(part.names()).collect();
            if let Some(verdict) = VERDICTS.read().get(&kind) {
                return *verdict;
            }
            let read = |bytes: &[u8]| drop(read::<T>(bytes));
            // The variant of a bare enum can be compared, but not that of one in a `Box` or an `Arc`.
            let is_compared = part.type_name == type_name::<T>()
                && place == "whole"
                && !part.type_name.ends_with('>');
            let trials = Trials { stored, part, read, enum_names: part.type_name };
            let verdict = trials.find_twins(is_compared) || trials.find_twins_behind_tag();
            if let Some(mut all) = Some(VERDICTS.write()).filter(|all| all.len() < MOST_VERDICTS) {
                all.insert(kind, verdict);
            }
            verdict
        })
    }
}

impl Part {
    fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.shape.name].into_iter().chain(self.shape.fields.iter().map(|(name, _)| *name))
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
    /// Text whose words include the name of the enum that is looked at.
    enum_names: &'a str,
}

impl Trials<'_> {
    /// If the part's own variant `is_compared`, only an enum directly inside it matters.
    fn find_twins(&self, is_compared: bool) -> bool {
        let (before, after) = self.around();
        let refusals = self.refusals(&[before, UNREADABLE, after]);
        let enums = refusals.iter().filter(|it| matches!(it, Refusal::NoVariant(_))).count();
        let Shape { name, fields } = &self.part.shape;
        self.end_of_variants(&refusals).is_some()
            && (!is_compared || enums > 1)
            && (self.are_twins_between(before, after, DEEPEST)
                || (*name == NONE && self.have_two_options())
                || self.have_twin_fields(before.len() + 1, fields))
    }

    /// An internally tagged enum writes its tag among the fields of what it holds, which may be an
    /// untagged enum. That one shows itself by its refusal when it is given only the tag.
    fn find_twins_behind_tag(&self) -> bool {
        let (before, after) = self.around();
        let [(_, tag), fields @ ..] = &self.part.shape.fields[..] else { return false };
        let outer = self.refusals(&[before, UNREADABLE, after]);
        let refusals = self.refusals(&[&self.stored[..tag.end], &[tag::END], after]);
        refusals.iter().filter(|it| !outer.contains(it)).any(|refusal| match refusal {
            Refusal::NoVariant(name) => {
                Trials { enum_names: name, ..*self }.have_twin_fields(tag.end, fields)
            }
            _ => false,
        })
    }

    fn around(&self) -> (&[u8], &[u8]) {
        (&self.stored[..self.part.bytes.start], &self.stored[self.part.bytes.end..])
    }

    /// Whether two variants hold an `Option`, so that each writes `None` alike.
    fn have_two_options(&self) -> bool {
        let (before, after) = self.around();
        let refusals = self.refusals(&[before, &[tag::SOME], UNREADABLE, after]);
        let variants = &refusals[..self.end_of_variants(&refusals).unwrap_or(0)];
        // In `Option<Enum>` the `None` is not the enum's.
        !self.part.type_name.contains("Option<")
            && variants.iter().filter_map(Refusal::expectation).count() > 1
    }

    /// Whether two variants have all of `fields`, which follow `start`, and need no other.
    fn have_twin_fields(&self, start: usize, fields: &[Field]) -> bool {
        if fields.is_empty() {
            return false;
        }
        let (head, rest) = self.stored.split_at(start);
        let mut obstacles = Vec::new();
        if self.stored[self.part.bytes.start] == tag::MAP {
            let refusals = self.refusals(&[head, NONSENSE, OBSTACLE, rest]);
            // Variants that deny unknown fields have just said how many they have.
            let only_these = Refusal::UnknownField { known: fields.len() };
            if refusals.iter().filter(|it| **it == only_these).count() == 1 {
                return false;
            }
            // Those that need more fields must fail before they reach the trial value.
            for refusal in refusals {
                if let Refusal::Missing(name) = refusal
                    && fields.iter().all(|(own, _)| *own != name)
                    && let Ok(length @ ..0x80) = u8::try_from(name.len())
                {
                    obstacles.extend([&[tag::STRING, length], name.as_bytes(), OBSTACLE].concat());
                }
            }
        } else if self.refusals(&[self.stored]).contains(&Refusal::BadValue) {
            // A longer tuple, which also has these fields, found too few.
            return false;
        }
        fields.iter().all(|(_, bytes)| {
            let before = [head, &obstacles, &self.stored[start..bytes.start]].concat();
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
        let variants = self.end_of_variants(&refusals);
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

    /// Where the outermost enum that is named gave up. A generic one may be named more than once.
    fn end_of_variants(&self, refusals: &[Refusal]) -> Option<usize> {
        let mut words: Vec<_> =
            self.enum_names.split(|it: char| !it.is_alphanumeric() && it != '_').collect();
        let mut is_named = |refusal: &Refusal| {
            let Refusal::NoVariant(name) = refusal else { return false };
            words.iter().position(|word| word == name).map(|at| words.swap_remove(at)).is_some()
        };
        (0..refusals.len()).filter(|at| is_named(&refusals[*at])).max()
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
