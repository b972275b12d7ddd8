//! What is sent on must mean what was authorised: a parsed request, spelled out again, parses to the same.
#![no_main]

use nearside_fuzz::head;
use nearside_fuzz::s3::Request;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let host_bucket = text.len().is_multiple_of(4).then_some("hosted");
    let Some(Ok(mut request)) = head(text).map(|head| Request::parse(head, host_bucket)) else {
        return;
    };
    let Ok(source) = request.copy_source() else { return };
    if let Some(source) = &source {
        request.set_copy_source(source).unwrap();
    }

    let line = format!("{} {}?{}", request.method, request.name.to_path(), request.query);
    let mut again = head(line.as_bytes()).unwrap();
    again.headers = request.headers.clone();
    let again = Request::parse(again, None).unwrap();
    assert_eq!(
        (again.operation, &again.name, &again.query),
        (request.operation, &request.name, &request.query)
    );
    assert_eq!(again.copy_source().unwrap(), source);
});
