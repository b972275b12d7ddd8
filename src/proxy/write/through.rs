//! A copy of an upload, taken as it streams by, so that what was just written need not be downloaded.

use std::sync::Arc;

use http_body_util::BodyExt;

use crate::cache::{NameRef, Terms, UploadCopy};
use crate::proxy::shared::Proxy;
use crate::s3::{self, Body, Operation, Request};

impl Proxy {
    /// Starts a copy of `request`'s body, if it is one to keep.
    pub(super) fn copy_upload(&self, request: &mut Request) -> Option<Arc<UploadCopy>> {
        let size = request
            .payload
            .length
            .filter(|size| (1..=self.write_through).contains(size))?;
        let is_plain = request.operation == Operation::PutObject
            && request.unfamiliar_parameter().is_none()
            && !request
                .headers
                .contains_key("x-amz-server-side-encryption-customer-algorithm")
            && !request
                .headers
                .contains_key("x-amz-server-side-encryption-customer-key")
            && !request.headers.contains_key("x-amz-write-offset-bytes");
        let limits = NameRef::new(self.requester(request, Terms::default()).ok()?, &request.name).limits();
        let may_store = s3::may_store(&request.headers) || limits.ignore_no_store;
        if !is_plain || !limits.cache || !may_store {
            return None;
        }
        let copy = self.cache.copy_upload(size);
        let (cache, sink) = (self.cache.clone(), copy.clone());
        let body = std::mem::take(&mut request.payload.body).inspect_frame(move |frame| {
            if let Some(data) = frame.data_ref() {
                cache.append_to_copy(&sink, data);
            }
        });
        request.payload.body = Body::new(body);
        Some(copy)
    }
}
