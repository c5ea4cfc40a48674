use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt::Debug,
};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use staunch_idempotency::codec::{Codec, CodecError, Serde};

use crate::{fails_with, random_json};

fn replay<T: Serialize + DeserializeOwned, U: Serialize + DeserializeOwned>(
    value: &T,
) -> Result<U, CodecError> {
    Serde.decode(Serde.encode(value)?)
}

#[track_caller]
fn comes_back<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(replay(&value), Ok(value));
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Plain {
    Unit,
    Newtype(Option<()>),
    Tuple(u8, char),
    Struct { at: std::net::IpAddr },
}

#[test]
fn the_stored_bytes_are_the_documented_ones() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Receipt {
        id: u32,
        ok: Option<bool>,
    }
    let stored = b"\x01\x0c\x09\x02id\x05\xac\x02\x09\x02ok\x04\x02\x0d";
    assert_eq!(Serde.encode(&Receipt { id: 300, ok: Some(true) }).unwrap(), stored[..]);
    assert_eq!(Serde.decode(Bytes::from_static(stored)), Ok(Receipt { id: 300, ok: Some(true) }));

    let rest = (
        (),
        false,
        None::<u8>,
        5,
        -1,
        1.0f32,
        1.0,
        std::ffi::CString::from(c"x"),
        Plain::Unit,
        Plain::Newtype(None),
    );
    let stored =
        b"\x01\x0b\x00\x01\x03\x15\x06\x00\x07\0\0\x80\x3f\x08\0\0\0\0\0\0\xf0\x3f\x0a\x01x\
                   \x09\x04Unit\x0c\x09\x07Newtype\x03\x0d\x0d";
    assert_eq!(Serde.encode(&rest).unwrap(), stored[..]);
    assert_eq!(Serde.decode(Bytes::from_static(stored)), Ok(rest));
}

#[test]
fn floats_come_back_bit_for_bit() {
    for bits in [
        f64::NAN.to_bits() | 7,
        (-0.0f64).to_bits(),
        f64::INFINITY.to_bits(),
        1,
        0x3fb9_9999_9999_999a,
    ] {
        assert_eq!(replay::<_, f64>(&f64::from_bits(bits)).unwrap().to_bits(), bits);
    }
    assert_eq!(replay::<_, f32>(&-f32::NAN).unwrap().to_bits(), (-f32::NAN).to_bits());
}

#[test]
fn what_json_loses_comes_back() {
    comes_back((u128::MAX, i128::MIN, u64::MAX, i64::MIN, 5u128, -5i128, 239u8, 240u8));
    comes_back([None, Some(None), Some(Some(())), Some(Some(()))]);
    comes_back(Some(Value::Null));
    comes_back(BTreeMap::from([((1, 'x'), vec![0u8, 255]), ((2, 'é'), vec![])]));
    comes_back((0..50).map(|n| (n, (0..n).collect())).collect::<HashMap<u8, HashSet<u8>>>());
    comes_back(Err::<u8, String>("declined".into()));
    let raw = serde_json::value::RawValue::from_string("{ \"a\": 1.50 }".into()).unwrap();
    assert_eq!(replay::<_, Box<serde_json::value::RawValue>>(&raw).unwrap().get(), raw.get());
}

#[test]
fn every_kind_of_enum_and_flattened_structs_come_back() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(u8),
        Plain(Plain),
        Patch { note: Option<Option<u8>> },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Internal {
        Paid { cents: f32 },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "t", content = "c")]
    enum Adjacent {
        Open,
        Paid(u8),
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        inner: Internal,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        steps: Vec<Adjacent>,
    }
    let plain = || {
        [
            Plain::Unit,
            Plain::Newtype(Some(())),
            Plain::Tuple(1, 'x'),
            Plain::Struct { at: [1, 2, 3, 4].into() },
        ]
    };
    comes_back(plain());
    comes_back(plain().map(Untagged::Plain));
    comes_back([Untagged::Number(1), Untagged::Patch { note: Some(None) }]);
    comes_back(Flattened { inner: Internal::Paid { cents: 0.1 }, steps: vec![] });
    comes_back(Flattened {
        inner: Internal::Paid { cents: 0.1 },
        steps: vec![Adjacent::Open, Adjacent::Paid(1)],
    });
}

#[test]
fn a_value_that_would_come_back_different_is_not_stored() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Ambiguous {
        Small(u8),
        Large(u64),
        Bare { id: u8 },
        Full { id: u8, cents: u8 },
        Twin { id: u8 },
    }
    assert!(Serde.encode(&vec![Ambiguous::Small(1), Ambiguous::Large(300)]).is_ok());
    assert!(Serde.encode(&Ambiguous::Bare { id: 1 }).is_ok());
    fails_with(Serde.encode(&vec![Ambiguous::Large(1)]), "different value");
    fails_with(Serde.encode(&vec![Ambiguous::Full { id: 1, cents: 2 }]), "stored alike");
    fails_with(Serde.encode(&Ambiguous::Twin { id: 1 }), "different value");
    fails_with(
        Serde.encode(&(0..200).fold(json!(0), |inner, _| json!([inner]))),
        "nested more than",
    );
}

#[test]
fn a_result_type_may_grow_and_an_error_never_quotes_the_result() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Grown {
        id: Option<u64>,
        note: Option<String>,
    }
    assert_eq!(replay(&json!({"id": 7, "gone": [1]})), Ok(Grown { id: Some(7), note: None }));
    let errors = [
        replay::<_, u8>(&json!("secret")).unwrap_err(),
        replay::<_, Plain>(&json!("secret")).unwrap_err(),
    ];
    assert!(!format!("{errors:?}").contains("secret"));
}

#[test]
fn any_json_comes_back_and_damaged_bytes_never_panic() {
    let mut rng = StdRng::seed_from_u64(3);
    for _ in 0..3000 {
        let value = random_json(&mut rng, 3);
        let mut bytes = Serde.encode(&value).unwrap().to_vec();
        comes_back(value);
        let at = rng.random_range(0..bytes.len());
        fails_with(Codec::<Value>::decode(&Serde, bytes[..at].to_vec().into()), "stored");
        bytes[at] = rng.random_range(0..16);
        let _: Result<Value, _> = Serde.decode(bytes.into());
    }
    let bottomless = [&[1][..], &[11; 100_000]].concat();
    fails_with(Codec::<Value>::decode(&Serde, bottomless.into()), "stored");
}

#[test]
fn an_optional_value_may_become_required_unless_it_was_absent() {
    assert_eq!(replay(&(Some("note".to_owned()), Some(Some(-7)))), Ok(("note".to_owned(), -7)));
    assert_eq!(replay(&Some(vec![Some(1.5)])), Ok(vec![1.5]));
    assert_eq!(replay(&Some(Plain::Tuple(1, 'x'))), Ok(Plain::Tuple(1, 'x')));
    fails_with(replay::<Option<String>, String>(&None), "stored");
}
