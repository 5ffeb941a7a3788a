#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(tensorpack_fuzz::state_file(bytes)));
