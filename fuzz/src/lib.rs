//! The protocol code, compiled without the rest of the program, and what the targets share.

#[path = "../../src/s3/mod.rs"]
pub mod s3;

/// Reads `METHOD TARGET`, then one `NAME:VALUE` a line.
pub fn head(text: &[u8]) -> Option<http::request::Parts> {
    let mut lines = text.split(|byte| *byte == b'\n');
    let (method, target) = split(lines.next()?, b' ')?;
    let mut request = http::Request::builder().method(method).uri(target);
    for (name, value) in lines.filter_map(|line| split(line, b':')) {
        request = request.header(name, value);
    }
    Some(request.body(()).ok()?.into_parts().0)
}

pub fn split(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    text.iter()
        .position(|byte| *byte == separator)
        .map(|at| (&text[..at], &text[at + 1..]))
}
