//! Header names as S3 spells them. HTTP ignores their case, but some clients look for `ETag` and nothing else.
//!
//! hyper writes them in lower case, or all in title case, which would give `Etag` and change the keys of metadata.

/// Respells `written`, if it is exactly one response head.
pub fn respell(written: &mut [u8]) {
    if !written.starts_with(b"HTTP/1.") || !written.ends_with(b"\r\n\r\n") {
        return;
    }
    let mut rest = written;
    while let Some(line_feed) = memchr::memchr(b'\n', rest) {
        rest = &mut rest[line_feed + 1..];
        if rest.starts_with(b"\r") {
            break;
        }
        respell_name(rest);
    }
}

fn respell_name(line: &mut [u8]) {
    // A hit's own headers come first, since looking at each of their letters would be a tenth of its work.
    let capitals: &[usize] = match line {
        [b'x', b'-', b'a', b'm', b'z', b'-', ..] => &[],
        _ if line.starts_with(b"etag:") => &[0, 1],
        _ if line.starts_with(b"age:") || line.starts_with(b"date:") => &[0],
        _ if line.starts_with(b"x-cache:") => &[0, 2],
        _ if line.starts_with(b"last-modified:") => &[0, 5],
        _ if line.starts_with(b"accept-ranges:") => &[0, 7],
        _ if line.starts_with(b"content-type:") || line.starts_with(b"content-length:") => &[0, 8],
        _ if line.starts_with(b"content-range:") => &[0, 8],
        _ => return capitalise_words(line),
    };
    for at in capitals {
        line[*at].make_ascii_uppercase();
    }
}

fn capitalise_words(line: &mut [u8]) {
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

    fn respelled(text: &str) -> String {
        let mut bytes = Vec::from(text);
        respell(&mut bytes);
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn only_names_in_a_head_change() {
        assert_eq!(
            respelled("HTTP/1.1 200 OK\r\netag: \"a-b\"\r\ncontent-type: a-b\r\nx-amz-meta-etag: c\r\n\r\n"),
            "HTTP/1.1 200 OK\r\nETag: \"a-b\"\r\nContent-Type: a-b\r\nx-amz-meta-etag: c\r\n\r\n"
        );
        for name in [
            "Age",
            "Date",
            "X-Cache",
            "Last-Modified",
            "Accept-Ranges",
            "Content-Length",
            "Content-Range",
            "Content-Security-Policy",
        ] {
            let head = |name: &str| format!("HTTP/1.1 200 OK\r\n{name}: a-b\r\n\r\n");
            assert_eq!(respelled(&head(&name.to_lowercase())), head(name));
        }
        let with_body = "HTTP/1.1 200 OK\r\nAge: 0\r\n\r\nrow\r\netag: 1\r\n\r\n";
        assert_eq!(respelled(with_body), with_body);
        let rest_of_a_head = "1.1 200 OK\r\netag: 1\r\n\r\n";
        assert_eq!(respelled(rest_of_a_head), rest_of_a_head);
    }
}
