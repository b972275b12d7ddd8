#![no_main]

use nearside_fuzz::trace::{decode, encode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The input as a file, as the compressed part, and as the text inside that.
    let head = &b"nearside trace 1\n"[..];
    let packed = zstd::bulk::compress(bytes, 1).unwrap();
    for file in [bytes.to_vec(), [head, bytes].concat(), [head, &packed].concat()] {
        if let Some(steps) = decode(&file).ok().filter(|steps| !steps.is_empty()) {
            assert_eq!(decode(&encode(&steps).unwrap()), Ok(steps));
        }
    }
});
