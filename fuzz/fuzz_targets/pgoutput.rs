//! No stream of changes makes the decoder panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    staunch::cache::decode_for_fuzzing(stream.split(|byte| *byte == 0xfe));
});
