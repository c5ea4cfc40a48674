//! Inputs and outputs: their types, and their bytes.

use serde::{Serialize, de::DeserializeOwned};
use staunch_store::codec::{Codec, Serde};

/// The most bytes of an input or an output.
const MAX_BYTES: usize = 1 << 20;

/// What a saga can take as its input, and a step can return.
pub trait Value: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Value for T {}

/// The codec checks that the value reads back unchanged. Its errors never quote the value.
pub(crate) fn encode<T: Value>(value: &T) -> Result<Vec<u8>, String> {
    let bytes = Serde.encode(value).map_err(|error| error.to_string())?;
    if bytes.len() > MAX_BYTES {
        return Err(format!("it takes {} bytes, and the limit is {MAX_BYTES}", bytes.len()));
    }
    Ok(bytes.into())
}

pub(crate) fn decode<T: Value>(bytes: Vec<u8>) -> Option<T> {
    Serde.decode(bytes.into()).ok()
}

pub(crate) fn decode_hex<T: Value>(digits: &str) -> Option<T> {
    decode(hex::decode(digits).ok()?)
}

/// The tuple of what a saga's steps returned, in order.
pub trait Outputs: Sized + Send + Sync + 'static {
    #[doc(hidden)]
    fn read(stored: &[String]) -> Option<Self>;
}

/// A tuple of outputs that has room for one more.
#[diagnostic::on_unimplemented(message = "a saga can have at most 16 steps")]
pub trait Append<T>: Outputs {
    /// This tuple with `T` at its end.
    type Longer: Outputs;
}

impl Outputs for () {
    fn read(_: &[String]) -> Option<Self> {
        Some(())
    }
}

macro_rules! tuples {
    ([$($earlier:ident)*]) => {};
    ([$($earlier:ident)*] $next:ident $($rest:ident)*) => {
        impl<$($earlier: Value,)* $next: Value> Append<$next> for ($($earlier,)*) {
            type Longer = ($($earlier,)* $next,);
        }

        impl<$($earlier: Value,)* $next: Value> Outputs for ($($earlier,)* $next,) {
            fn read(stored: &[String]) -> Option<Self> {
                let mut stored = stored.iter();
                Some(($(decode_hex::<$earlier>(stored.next()?)?,)* decode_hex(stored.next()?)?,))
            }
        }

        tuples!([$($earlier)* $next] $($rest)*);
    };
}

tuples!([] A B C D E F G H I J K L M N O P);
