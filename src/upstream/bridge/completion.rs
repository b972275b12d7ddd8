//! CompleteMultipartUpload is an ordinary write of the parts, one after another. So it is as atomic as a PUT, and
//! takes the same conditions.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body_util::BodyExt;
use md5::{Digest, Md5};

use super::multipart::{about, id_of};
use super::store::{Draft, Result, Summary, is_missing_key};
use super::{Bridge, headers, intake, reply};
use crate::s3::xml::{self, Element};
use crate::s3::{Body, Error, Request, Response, header};

/// S3's minimum for every part but the last.
const MIN_PART: u64 = 5 << 20;

struct Part {
    number: usize,
    size: u64,
    etag: String,
    /// What the completion says of it, as a header would.
    checksum: Option<(HeaderName, HeaderValue)>,
}

fn invalid_part() -> Error {
    Error::bad_request(
        "InvalidPart",
        "A part was not uploaded, or has another ETag or checksum.",
    )
}

impl Bridge {
    pub(super) async fn complete_upload(&self, request: Request) -> Result<Response> {
        let (name, id) = (&request.name, id_of(&request.query));
        let condition = headers::condition(&request.headers)?;
        let document = xml::parse(&request.payload.body.read_all(xml::MAX_BODY).await?)?;
        self.uploads.check(name, id).await?;
        let mut description = self.uploads.manifest(name.bucket(), id).await?.description;
        let parts = choose(document, &self.uploads.parts(name.bucket(), id).await?)?;
        let size = parts.iter().map(|part| part.size).fold(0, u64::saturating_add);
        if header(&request.headers, "x-amz-mp-object-size").is_some_and(|declared| declared.parse() != Ok(size)) {
            return Err(
                Error::bad_request("InvalidRequest", "The parts do not add up to x-amz-mp-object-size.").into(),
            );
        }
        let runs = parts.chunk_by(|one, next| one.size == next.size);
        description.parts = runs
            .filter_map(|run| Some((run.first()?.size, run.len() as u16)))
            .collect();
        let draft = Draft {
            size,
            description,
            condition,
            etag: etag_of(&parts),
        };
        let checksums = checksums_of_bytes(&request.headers, &parts).await;

        let turn = self.transfers.acquire().await;
        let body = intake::verified(checksums, self.join(name.bucket(), id, parts)?)?;
        let written = self.store.write(name, draft, intake::exactly(size, body)).await?;
        drop(turn);
        if let Err(failure) = self.uploads.remove(name.bucket(), id).await {
            tracing::warn!(?name, %failure, "the parts of a completed upload stay until they count as abandoned");
        }
        let result = about("CompleteMultipartUploadResult", name).with_text("Location", name.to_path());
        Ok(result.with_text("ETag", reply::quoted(&written.etag)).into_response())
    }

    /// The parts' bytes. It fails if a part has been replaced since it was chosen, or has another checksum.
    fn join(&self, bucket: &str, id: &str, parts: Vec<Part>) -> Result<Body> {
        let named = |part: Part| Ok((self.uploads.part_name(bucket, id, part.number)?, part));
        let parts = parts.into_iter().map(named).collect::<Result<Vec<_>>>()?;
        let store = self.store.clone();
        let bodies = stream::iter(parts).then(move |(name, part)| {
            let store = store.clone();
            async move {
                let body = match store.read(&name, None).await {
                    Ok((found, body)) if found.summary.etag == part.etag => body,
                    Err(failure) if !is_missing_key(&failure) => return Err(failure.error),
                    _ => return Err(invalid_part()),
                };
                let body = intake::verified(part.checksum.into_iter().collect(), body)?;
                Ok(body
                    .map_err(|error| {
                        if error.code == "BadDigest" {
                            invalid_part()
                        } else {
                            error
                        }
                    })
                    .into_data_stream())
            }
        });
        Ok(Body::from_stream(bodies.try_flatten()))
    }
}

/// The parts that a completion names, out of those uploaded.
fn choose(document: Element, uploaded: &[(usize, Summary)]) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for part in document.all("Part") {
        let number = part.text_of("PartNumber").and_then(|text| text.trim().parse().ok());
        let (number, etag) = number
            .zip(part.text_of("ETag"))
            .ok_or_else(|| xml::malformed("a Part lacks its number or ETag"))?;
        parts.push(Part {
            number,
            size: 0,
            etag: etag.trim().trim_matches('"').to_owned(),
            checksum: checksum_of(part)?,
        });
    }
    if document.name != "CompleteMultipartUpload" || parts.is_empty() {
        return Err(xml::malformed("expected CompleteMultipartUpload with at least one Part").into());
    }
    if !parts.is_sorted_by(|one, next| one.number < next.number) {
        return Err(Error::bad_request("InvalidPartOrder", "Parts must be listed in ascending order.").into());
    }
    for part in &mut parts {
        let found = uploaded
            .binary_search_by_key(&part.number, |(number, _)| *number)
            .ok()
            .and_then(|at| uploaded.get(at));
        part.size = found
            .filter(|(_, found)| found.etag == part.etag)
            .ok_or_else(invalid_part)?
            .1
            .size;
    }
    if parts.iter().rev().skip(1).any(|part| part.size < MIN_PART) {
        return Err(Error::bad_request("EntityTooSmall", "Every part but the last has at least 5 MiB.").into());
    }
    Ok(parts)
}

fn checksum_of(part: &Element) -> Result<Option<(HeaderName, HeaderValue)>> {
    let mut given = part.children.iter().filter(|field| !field.text.is_empty());
    let Some((algorithm, text)) = given.find_map(|field| Some((field.name.strip_prefix("Checksum")?, &field.text)))
    else {
        return Ok(None);
    };
    let algorithm = algorithm.to_ascii_lowercase();
    if !headers::CHECKSUMS.contains(&algorithm.as_str()) {
        return Err(headers::unsupported("this checksum").into());
    }
    let name = HeaderName::try_from(format!("x-amz-checksum-{algorithm}")).ok();
    Ok(Some(
        name.zip(HeaderValue::try_from(text.trim()).ok())
            .ok_or_else(invalid_part)?,
    ))
}

/// A completion's checksum is either of the parts' checksums or of all the bytes, and clients need not say which.
/// These are the ones that are not the former.
async fn checksums_of_bytes(asked: &HeaderMap, parts: &[Part]) -> HeaderMap {
    let digests = parts
        .iter()
        .filter_map(|part| BASE64_STANDARD.decode(&part.checksum.as_ref()?.1).ok());
    let digests = bytes::Bytes::from(digests.flatten().collect::<Vec<u8>>());
    let mut others = HeaderMap::new();
    for (name, value) in &headers::checksums(asked) {
        let bare = value.as_bytes().strip_suffix(format!("-{}", parts.len()).as_bytes());
        let value = bare
            .and_then(|bare| HeaderValue::from_bytes(bare).ok())
            .unwrap_or_else(|| value.clone());
        let composite = intake::verified(
            HeaderMap::from_iter([(name.clone(), value.clone())]),
            digests.clone().into(),
        );
        if digests.is_empty() || async { composite?.read_all(digests.len()).await }.await.is_err() {
            others.insert(name, value);
        }
    }
    others
}

/// S3's ETag of a multipart object, if the parts' ETags are MD5s.
fn etag_of(parts: &[Part]) -> Option<String> {
    let mut md5 = Md5::new();
    for part in parts {
        md5.update(hex::decode(&part.etag).ok()?);
    }
    Some(format!("{}-{}", hex::encode(md5.finalize()), parts.len()))
}
