//! The README and the pages of the manual, as doc tests.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
