//! An untagged enum replays as the variant that it was, or is not stored.

use std::{collections::BTreeMap, fmt::Debug, net::IpAddr};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use staunch_idempotency::codec::{Codec, Serde};

use crate::fails_with;

macro_rules! types {
    ($($item:item)*) => { $(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)* };
}

types! {
    struct Receipt { id: u32 }
    struct Holder<T> { value: T, after: String }
    struct Wrapper<T>(T);
    #[serde(tag = "type")] enum Tagged<T> { Paid { value: T, cents: u8 } }
    #[serde(untagged)] enum Expandable<T> { Id(String), Whole(Box<Holder<T>>) }
    #[serde(try_from = "String")] struct Email(String);
    enum Colour { Red }
    enum Size { Small }
    #[serde(untagged)] enum Either<A, B> { First(A), Second(B) }
    #[serde(untagged)] enum Contact { Email(String), Phone(String) }
    #[serde(untagged)] enum Reply { Contact(Contact), Code(u8) }
    #[serde(untagged)] enum Source { Card { id: u8 }, Bank { id: u8 } }
    #[serde(tag = "type")] enum Behind<T> { Paid(T) }
    #[serde(untagged)] enum Optional { Cents(Option<u8>), Text(Option<String>) }
    #[serde(untagged)] enum Units { Pending, Failed }
    #[serde(untagged)] enum Pairs { From(u8, u8), To(u8, u8) }
    #[serde(untagged)] enum Lengths { Three(u8, u8, u8), Two(u8, u8) }
    #[serde(untagged)] enum Fields {
        Full { id: u8, name: String },
        Declined { why: String, id: u8 },
        Bare { id: u8 },
        Named { id: String },
    }
    #[serde(untagged, deny_unknown_fields)] enum Strict { Bare { id: u8 }, Full { id: u8, cents: u8 } }
    #[serde(untagged)] enum SameFields {
        Declined { why: String },
        Paid { id: u8, note: String },
        Refunded { note: String, id: u8 },
        Done { id: u8 },
        Failed { id: u8, #[serde(skip_serializing_if = "Option::is_none")] code: Option<u8> },
    }
}

impl TryFrom<String> for Email {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.contains('@') { Ok(Self(text)) } else { Err("no @") }
    }
}

trait Value: Serialize + DeserializeOwned + Clone + Debug + PartialEq {}

impl<T: Serialize + DeserializeOwned + Clone + Debug + PartialEq> Value for T {}

/// Checks `value` inside each kind of container.
#[track_caller]
fn check<T: Value>(value: T, is_stored: bool) {
    fn replay<T: Value>(value: T) -> (Option<bool>, String) {
        let replay = Serde.encode(&value).and_then(|bytes| Serde.decode(bytes));
        (replay.ok().map(|replay: T| replay == value), format!("{value:?}"))
    }
    let value = || value.clone();
    let holder = || Holder { value: value(), after: "text".into() };
    for (is_equal, shown) in [
        replay(Box::new(value())),
        replay(Ok::<_, ()>(value())),
        replay(Some(value())),
        replay(vec![value(), value()]),
        replay((1, value())),
        replay(BTreeMap::from([(1, value())])),
        replay(Wrapper(value())),
        replay(holder()),
        replay(vec![Tagged::Paid { value: value(), cents: 1 }]),
        replay(vec![Expandable::Id("7".into()), Expandable::Whole(holder().into())]),
    ] {
        assert_eq!(is_equal, is_stored.then_some(true), "{shown}");
    }
}

fn second<T: Value>(value: T) -> Either<T, T> {
    Either::Second(value)
}

#[test]
fn a_variant_that_would_replay_as_another_is_not_stored() {
    check(second("555".to_owned()), false);
    check(second(5u64), false);
    check(second(true), false);
    check(second(Receipt { id: 1 }), false);
    check(second(vec![vec!["555".to_owned()]]), false);
    check(second(BTreeMap::from([("a".to_owned(), 1u8)])), false);
    check(second(IpAddr::from([1, 2, 3, 4])), false);
    check(Either::<Vec<String>, Vec<u8>>::Second(vec![]), false);
    check(Units::Failed, false);
    check(Reply::Contact(Contact::Phone("555".into())), false);
    check(Behind::Paid(Source::Bank { id: 1 }), false);
    check(Behind::Paid(second(Receipt { id: 1 })), false);
    check(Optional::Text(None), false);
    check(Either::<Either<u8, String>, String>::Second("555".into()), false);
    fails_with(Serde.encode(&Reply::Contact(Contact::Phone("555".into()))), "stored alike");
    check(Pairs::To(1, 2), false);
    check(SameFields::Refunded { note: "x".into(), id: 1 }, false);
    check(SameFields::Failed { id: 1, code: None }, false);
}

#[test]
fn variants_that_can_be_told_apart_are_stored() {
    fn both<A: Value, B: Value>(first: A, second: B) {
        check(Either::<A, B>::First(first), true);
        check(Either::<A, B>::Second(second), true);
    }
    let text = || "555".to_owned();
    both(5u64, text());
    both(5u8, 500u64);
    both(text(), Receipt { id: 1 });
    both(text(), serde_json::json!([1]));
    both(Email("a@b".into()), text());
    both(IpAddr::from([1, 2, 3, 4]), text());
    both(vec![text()], vec![1u32]);
    both(Colour::Red, Size::Small);
    check(Lengths::Three(1, 2, 3), true);
    check(Lengths::Two(1, 2), true);
    check(Optional::Text(Some(text())), true);
    check(None::<Either<u8, String>>, true);
    check(Behind::Paid(Fields::Bare { id: 1 }), true);
    check(Behind::Paid(Receipt { id: 1 }), true);
    assert!(Serde.encode(&Contact::Email(text())).is_ok());
    check(Strict::Bare { id: 1 }, true);
    check(Strict::Full { id: 1, cents: 2 }, true);
    check(SameFields::Declined { why: text() }, true);
    check(Fields::Full { id: 1, name: text() }, true);
    check(Fields::Declined { why: text(), id: 1 }, true);
    check(Fields::Bare { id: 1 }, true);
    check(Fields::Named { id: text() }, true);
}
