//! The operations of a multipart upload, but for its completion.

use http::StatusCode;

use super::listing::{Spelling, page_of};
use super::page::MAX_ENTRIES;
use super::store::{Draft, Result, Written};
use super::uploads::MAX_PARTS;
use super::{Bridge, headers, intake, reply, write};
use crate::s3::xml::Element;
use crate::s3::{Body, ByteRange, Error, Name, Query, Request, Response, copy};

pub fn id_of(query: &Query) -> &str {
    query.get("uploadId").unwrap_or_default()
}

pub fn about(root: &str, name: &Name) -> Element {
    Element::new(root)
        .with_text("Bucket", name.bucket())
        .with_text("Key", name.key())
}

impl Bridge {
    pub(super) async fn begin_upload(&self, request: Request) -> Result<Response> {
        let description = headers::description(&request.headers)?;
        self.store.check_description(&description)?;
        let id = self.uploads.begin(&request.name, description).await?;
        Ok(about("InitiateMultipartUploadResult", &request.name)
            .with_text("UploadId", id)
            .into_response())
    }

    pub(super) async fn put_part(&self, mut request: Request) -> Result<Response> {
        let (size, body) = intake::upload(&mut request)?;
        Ok(write::stored(
            &self.store_part(&request.name, &request.query, size, body).await?,
        ))
    }

    pub(super) async fn copy_part(&self, request: Request) -> Result<Response> {
        let range = copy::range(&request.headers)?;
        let _turn = self.transfers.acquire().await;
        let (_, source, body) = self.open_source(&request, range).await?;
        let size = copy::check_size(match range {
            None => source.summary.size,
            Some(ByteRange::Between(first, last)) if last < source.summary.size => last - first + 1,
            Some(_) => return Err(copy::bad_range().into()),
        })?;
        let written = self
            .store_part(&request.name, &request.query, size, intake::exactly(size, body))
            .await?;
        Ok(write::copied("CopyPartResult", &written))
    }

    async fn store_part(&self, name: &Name, query: &Query, size: u64, body: Body) -> Result<Written> {
        let number = headers::number(query, "partNumber")?.filter(|number| (1..=MAX_PARTS).contains(number));
        let number = number.ok_or_else(|| Error::invalid_argument("partNumber is between 1 and 10,000."))?;
        self.uploads.check(name, id_of(query)).await?;
        let part = self.uploads.part_name(name.bucket(), id_of(query), number)?;
        self.store
            .write(
                &part,
                Draft {
                    size,
                    ..Draft::default()
                },
                body,
            )
            .await
    }

    pub(super) async fn abort_upload(&self, request: Request) -> Result<Response> {
        self.uploads.check(&request.name, id_of(&request.query)).await?;
        self.uploads
            .remove(request.name.bucket(), id_of(&request.query))
            .await?;
        Ok(reply::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn list_parts(&self, request: Request) -> Result<Response> {
        let (name, id) = (&request.name, id_of(&request.query));
        let after = headers::number(&request.query, "part-number-marker")?.unwrap_or(0);
        let limit = headers::number(&request.query, "max-parts")?
            .unwrap_or(MAX_ENTRIES)
            .min(MAX_ENTRIES);
        self.uploads.check(name, id).await?;
        let mut parts = self.uploads.parts(name.bucket(), id).await?;
        parts.retain(|(number, _)| *number > after);
        let is_truncated = parts.len() > limit;
        parts.truncate(limit);
        let mut result = about("ListPartsResult", name)
            .with_text("UploadId", id)
            .with_text("StorageClass", "STANDARD")
            .with_text("PartNumberMarker", after)
            .with_text(
                "NextPartNumberMarker",
                parts.last().map_or(after, |(number, _)| *number),
            )
            .with_text("MaxParts", limit)
            .with_text("IsTruncated", is_truncated);
        result.children.extend(parts.into_iter().map(|(number, part)| {
            Element::new("Part")
                .with_text("PartNumber", number)
                .with_text("LastModified", reply::xml_date(part.modified))
                .with_text("ETag", reply::quoted(&part.etag))
                .with_text("Size", part.size)
        }));
        Ok(result.into_response())
    }

    pub(super) async fn list_uploads(&self, request: Request) -> Result<Response> {
        let (query, bucket) = (&request.query, request.name.bucket());
        let (spelling, page) = (Spelling::of(query)?, page_of(query, "max-uploads", "key-marker")?);
        let after_id = query.get("upload-id-marker").unwrap_or_default();
        let mut entries = Vec::new();
        for (key, id, started) in self.uploads.all(bucket).await? {
            let is_later_of_same_key = key == page.after && !after_id.is_empty() && id.as_str() > after_id;
            if page.wants(&key) || is_later_of_same_key && key.starts_with(&page.prefix) {
                entries.push(match page.group_of(&key) {
                    Some(group) => (group.to_owned(), None),
                    None => (key, Some((id, started))),
                });
            }
        }
        entries.dedup();
        let mut result = spelling
            .heading(
                Element::new("ListMultipartUploadsResult").with_text("Bucket", bucket),
                &page,
            )
            .with_text("KeyMarker", spelling.spell(&page.after))
            .with_text("UploadIdMarker", after_id)
            .with_text("MaxUploads", page.limit)
            .with_text("IsTruncated", entries.len() > page.limit);
        entries.truncate(page.limit);
        if let Some((key, upload)) = entries.last() {
            let id = upload.as_ref().map_or("", |(id, _)| id);
            result = result
                .with_text("NextKeyMarker", spelling.spell(key))
                .with_text("NextUploadIdMarker", id);
        }
        entries.sort_by_key(|(_, upload)| upload.is_none());
        result.children.extend(entries.into_iter().map(|(key, upload)| {
            match upload {
                None => Element::new("CommonPrefixes").with_text("Prefix", spelling.spell(&key)),
                Some((id, started)) => Element::new("Upload")
                    .with_text("Key", spelling.spell(&key))
                    .with_text("UploadId", id)
                    .with_text("StorageClass", "STANDARD")
                    .with_text("Initiated", reply::xml_date(started)),
            }
        }));
        Ok(result.into_response())
    }
}
