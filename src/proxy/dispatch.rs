//! Where every authorised request comes in.

use std::sync::Arc;

use super::event::{Answer, Asked, Event};
use super::outcome::Outcome;
use super::shared::Proxy;
use crate::s3::{Error, Operation, Request, Response, stripe};

impl Proxy {
    pub async fn handle(self: &Arc<Self>, request: Request) -> (Response, Event) {
        // All but object reads are boxed, so that a hit does not pay for the size of their futures.
        match request.operation {
            Operation::GetObject if request.headers.contains_key(stripe::STRIPE) => {
                Box::pin(self.read_for_peer(request)).await
            }
            Operation::GetObject | Operation::HeadObject => self.read(request).await,
            Operation::ListObjects | Operation::ListObjectsV2 | Operation::ListObjectVersions => {
                Box::pin(self.list(request)).await
            }
            _ => {
                let event = Event::new(request.name.clone(), Asked::Other, Answer::Other, Outcome::Bypass);
                let answer = Box::pin(self.dispatch(request)).await;
                (answer.unwrap_or_else(Error::into_response), event)
            }
        }
    }

    async fn dispatch(self: &Arc<Self>, request: Request) -> Result<Response, Error> {
        match request.operation {
            Operation::ListBuckets => self.list_buckets(request).await,
            Operation::CreateBucket | Operation::DeleteBucket => {
                // A task of its own, so that the cache hears of the change even if the client hangs up.
                let change = tokio::spawn(self.clone().change_bucket(request));
                change.await.map_err(|error| Error::internal(error.to_string()))?
            }
            Operation::DeleteObjects => self.write(request).await,
            Operation::CreateMultipartUpload => self.create_upload(request).await,
            Operation::AbortMultipartUpload => self.abort_upload(request).await,
            Operation::CompleteMultipartUpload => self.complete_upload(request).await,
            Operation::UploadPart | Operation::UploadPartCopy => self.upload_part(request).await,
            operation if operation.changes_object() => self.write(request).await,
            Operation::GetPart | Operation::SelectObjectContent => {
                let caller = request.caller.clone();
                self.admit_relayed(self.relay(request).await?, caller.as_ref()).await
            }
            _ => self.relay(request).await,
        }
    }

    /// Creating or deleting a bucket outdates its cached 404s and listings. Some stores also delete its objects with it.
    async fn change_bucket(self: Arc<Self>, request: Request) -> Result<Response, Error> {
        let bucket = request.name.clone();
        let operation = request.operation;
        let answer = self.relay(request).await;
        let changed_nothing = match &answer {
            Ok(response) => response.status().is_client_error(),
            Err(_) => operation == Operation::CreateBucket,
        };
        if !changed_nothing {
            self.cache.invalidate_all(bucket.as_str());
        }
        answer
    }
}
