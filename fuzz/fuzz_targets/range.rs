//! A range lies within its object, and both headers survive being written out.
#![no_main]

use nearside_fuzz::s3::{ByteRange, ContentRange};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(range) = ByteRange::parse(text) {
        assert_eq!(ByteRange::parse(&range.to_string()), Some(range));
        for size in [0, 1, 1000, i64::MAX.unsigned_abs()] {
            let Some(span) = range.resolve(size) else { continue };
            let answer = ContentRange { span, size };
            assert_eq!(ContentRange::parse(&answer.to_string()), Some(answer));
        }
    }
    if let Some(ContentRange { span, size }) = ContentRange::parse(text) {
        assert_eq!(ByteRange::of(&span).resolve(size), Some(span));
    }
});
