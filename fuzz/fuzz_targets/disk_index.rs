#![no_main]

use nearside_fuzz::cache::{BLOCK, decode_index, state_survives};

/// With a right checksum, or next to no input would get past that.
fn sealed(fields: &[u8]) -> Vec<u8> {
    [fields, &crc_fast::crc32_iscsi(fields).to_le_bytes()].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let data_length = 1 << 24;
    let entries = bytes.chunks(32).flat_map(sealed);
    let index: Vec<u8> = std::iter::once(b'M').chain(entries).collect();
    for location in decode_index(&index, data_length)
        .chain(decode_index(bytes, data_length))
        .flatten()
    {
        assert!(location.end() <= data_length && location.key.offset % BLOCK + u64::from(location.length) <= BLOCK);
    }
    assert!(state_survives(&sealed(bytes)));
});
