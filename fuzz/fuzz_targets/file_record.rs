#![no_main]

use nearside_fuzz::upstream::bridge::record::parse;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    for record in parse(text) {
        assert_eq!(parse(&serde_json::to_vec(&record).unwrap()), [record]);
    }
});
