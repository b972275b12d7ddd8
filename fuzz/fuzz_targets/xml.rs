//! No document panics the parser, and the keys of a batch delete survive being written out.
#![no_main]

use nearside_fuzz::s3::xml::{self, Element};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let Ok(document) = xml::parse(text) else { return };
    let Ok(keys) = xml::keys_to_delete(&document) else {
        return;
    };
    let add = |all: Element, key| all.with(Element::new("Object").with_text("Key", key));
    let again = xml::parse(keys.iter().fold(Element::new("Delete"), add).to_document().as_bytes()).unwrap();
    assert_eq!(xml::keys_to_delete(&again).unwrap(), keys);
});
