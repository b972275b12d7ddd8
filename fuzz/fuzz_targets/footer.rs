#![no_main]

use nearside_fuzz::format::footer::{Layout, locate};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let size = file.len() as u64;
    if let Some(footer) = locate(file, size) {
        assert!(footer.span.start <= size && footer.span.end == size);
    }
    let data_end = 1 << 30;
    for chunk in Layout::parse(file, data_end).map_or(Vec::new(), |layout| layout.chunks) {
        assert!(chunk.span.start < chunk.span.end && chunk.span.end <= data_end);
    }
});
