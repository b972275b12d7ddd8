//! Header names as S3 spells them. HTTP ignores their case, but some clients look for `ETag` and nothing else.
//!
//! hyper writes them in lower case, or all in title case, which would give `Etag` and change the keys of metadata.

/// Respells a copy of `written` into `respelled`, if it is exactly one response head. The length stays the same.
pub fn respell(written: &[u8], respelled: &mut Vec<u8>) -> bool {
    if !written.starts_with(b"HTTP/1.") || !written.ends_with(b"\r\n\r\n") {
        return false;
    }
    respelled.clear();
    respelled.extend_from_slice(written);
    for line_feed in memchr::memchr_iter(b'\n', written) {
        match &mut respelled[line_feed + 1..] {
            [b'\r', ..] => break,
            [b'x', b'-', b'a', b'm', b'z', b'-', ..] => {}
            name @ [b'e', b't', b'a', b'g', b':', ..] => name[..2].make_ascii_uppercase(),
            line => capitalise_name(line),
        }
    }
    true
}

fn capitalise_name(line: &mut [u8]) {
    let mut starts_word = true;
    for byte in line.iter_mut().take_while(|byte| **byte != b':') {
        if starts_word {
            byte.make_ascii_uppercase();
        }
        starts_word = *byte == b'-';
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respelled(text: &str) -> Option<String> {
        let mut bytes = Vec::new();
        respell(text.as_bytes(), &mut bytes).then(|| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn only_names_in_a_head_change() {
        assert_eq!(
            respelled("HTTP/1.1 200 OK\r\netag: \"a-b\"\r\ncontent-type: a-b\r\nx-amz-meta-etag: c\r\n\r\n").unwrap(),
            "HTTP/1.1 200 OK\r\nETag: \"a-b\"\r\nContent-Type: a-b\r\nx-amz-meta-etag: c\r\n\r\n"
        );
        let with_body = "HTTP/1.1 200 OK\r\nAge: 0\r\n\r\nrow\r\netag: 1\r\n\r\n";
        assert_eq!(respelled(with_body).unwrap(), with_body);
        assert_eq!(respelled("1.1 200 OK\r\netag: 1\r\n\r\n"), None);
    }
}
