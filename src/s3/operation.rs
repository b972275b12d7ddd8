//! The allow-list of S3 operations. Nothing else is signed with the upstream's credentials.

use http::{Method, StatusCode};

use super::{Error, Name, Query};

macro_rules! operations {
    ($($operation:ident),* $(,)?) => {
        /// The `BucketConfiguration` operations stand for all of a bucket's subresources: policy, lifecycle, and so on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Operation { $($operation),* }

        impl Operation {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$operation => stringify!($operation)),* }
            }
        }
    };
}

operations! {
    ListBuckets, Preflight,
    HeadBucket, CreateBucket, DeleteBucket, GetBucketLocation,
    GetBucketConfiguration, PutBucketConfiguration, DeleteBucketConfiguration,
    ListObjects, ListObjectsV2, ListObjectVersions, ListMultipartUploads, DeleteObjects,
    GetObject, HeadObject, PutObject, CopyObject, DeleteObject,
    CreateMultipartUpload, UploadPart, UploadPartCopy, ListParts, CompleteMultipartUpload, AbortMultipartUpload,
    GetPart, GetObjectTagging, PutObjectTagging, DeleteObjectTagging, GetObjectAcl, PutObjectAcl,
    GetObjectRetention, PutObjectRetention, GetObjectLegalHold, PutObjectLegalHold,
    GetObjectAnnotation, PutObjectAnnotation, DeleteObjectAnnotation, ListObjectAnnotations,
    GetObjectAttributes, GetObjectTorrent, RestoreObject, SelectObjectContent, UpdateObjectEncryption,
}

#[rustfmt::skip]
const BUCKET_CONFIGURATIONS: &[&str] = &[
    "abac", "accelerate", "acl", "analytics", "cors", "default-storage-class", "encryption", "intelligent-tiering",
    "inventory", "lifecycle", "logging", "metadataAnnotationTable", "metadataConfiguration", "metadataInventoryTable",
    "metadataJournalTable", "metadataTable", "metrics", "notification", "object-lock", "ownershipControls", "policy",
    "policyStatus", "publicAccessBlock", "replication", "requestPayment", "tagging", "versioning", "website",
];

#[rustfmt::skip]
const OTHER_SUBRESOURCES: &[&str] = &[
    "annotation", "attributes", "delete", "legal-hold", "list-type", "location", "renameObject", "restore", "retention",
    "select", "session", "torrent", "uploadId", "uploads", "versions",
];

#[rustfmt::skip]
const ARGUMENTS: &[&str] = &[
    "annotation-prefix", "annotationName", "bucket-region", "continuation-token", "delimiter", "encoding-type",
    "fetch-owner", "id", "key-marker", "marker", "max-annotation-results", "max-buckets", "max-directory-buckets",
    "max-keys", "max-parts", "max-uploads", "part", "part-number-marker", "partNumber", "prefix", "select-type",
    "start-after", "upload-id-marker", "version-id-marker", "versionId",
];

fn is_subresource(name: &str) -> bool {
    BUCKET_CONFIGURATIONS.contains(&name) || OTHER_SUBRESOURCES.contains(&name)
}

/// Whether S3 defines this query parameter. It ignores those that start with `x-`.
pub(super) fn is_familiar(name: &str) -> bool {
    is_subresource(name) || ARGUMENTS.contains(&name) || name.starts_with("response-") || name.starts_with("x-")
}

impl Operation {
    pub(super) fn identify(method: &Method, name: &Name, query: &Query, copies: bool) -> Result<Self, Error> {
        if method == Method::OPTIONS && !name.bucket().is_empty() {
            return Ok(Self::Preflight);
        }
        let mut subresources = query.iter().map(|(name, _)| name).filter(|name| is_subresource(name));
        let subresource = subresources.next().unwrap_or_default();
        if let Some(second) = subresources.next() {
            return Err(Error::invalid_argument(format!(
                "Conflicting query parameters: {subresource}, {second}."
            )));
        }
        let verb = method.as_str();
        let operation = match (name.bucket(), name.key()) {
            ("", _) => (verb == "GET" && subresource.is_empty()).then_some(Self::ListBuckets),
            (_, "") => Self::on_bucket(verb, subresource),
            _ => Self::on_object(verb, subresource, copies),
        };
        match operation {
            // Without a part number, some stores would take this for a PUT of the object itself.
            Some(Self::UploadPart | Self::UploadPartCopy) if !query.has("partNumber") => {
                Err(Error::invalid_argument("An upload of a part needs partNumber."))
            }
            Some(Self::ListParts) if query.has("part") => Ok(Self::GetPart),
            Some(Self::GetObjectAnnotation) if !query.has("annotationName") => Ok(Self::ListObjectAnnotations),
            Some(operation) => Ok(operation),
            None if ["GET", "HEAD", "PUT", "POST", "DELETE", "OPTIONS"].contains(&verb) => Err(Error::not_implemented(
                "This is not an S3 object or bucket operation that the proxy relays.",
            )),
            None => Err(Error::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "MethodNotAllowed",
                "S3 has no such method.",
            )),
        }
    }

    fn on_bucket(verb: &str, subresource: &str) -> Option<Self> {
        let configures = BUCKET_CONFIGURATIONS.contains(&subresource);
        Some(match (verb, subresource) {
            ("HEAD", "") => Self::HeadBucket,
            ("PUT", "") => Self::CreateBucket,
            ("DELETE", "") => Self::DeleteBucket,
            ("GET", "") => Self::ListObjects,
            ("GET", "list-type") => Self::ListObjectsV2,
            ("GET", "versions") => Self::ListObjectVersions,
            ("GET", "uploads") => Self::ListMultipartUploads,
            ("GET", "location") => Self::GetBucketLocation,
            ("POST", "delete") => Self::DeleteObjects,
            ("GET", _) if configures => Self::GetBucketConfiguration,
            ("PUT", _) if configures => Self::PutBucketConfiguration,
            ("POST", "metadataConfiguration" | "metadataTable") => Self::PutBucketConfiguration,
            ("DELETE", _) if configures => Self::DeleteBucketConfiguration,
            _ => return None,
        })
    }

    fn on_object(verb: &str, subresource: &str, copies: bool) -> Option<Self> {
        Some(match (verb, subresource) {
            ("GET", "") => Self::GetObject,
            ("HEAD", "") => Self::HeadObject,
            ("PUT", "") if copies => Self::CopyObject,
            ("PUT", "") => Self::PutObject,
            ("DELETE", "") => Self::DeleteObject,
            ("POST", "uploads") => Self::CreateMultipartUpload,
            ("PUT", "uploadId") if copies => Self::UploadPartCopy,
            ("PUT", "uploadId") => Self::UploadPart,
            ("GET", "uploadId") => Self::ListParts,
            ("POST", "uploadId") => Self::CompleteMultipartUpload,
            ("DELETE", "uploadId") => Self::AbortMultipartUpload,
            ("GET", "tagging") => Self::GetObjectTagging,
            ("PUT", "tagging") => Self::PutObjectTagging,
            ("DELETE", "tagging") => Self::DeleteObjectTagging,
            ("GET", "acl") => Self::GetObjectAcl,
            ("PUT", "acl") => Self::PutObjectAcl,
            ("GET", "retention") => Self::GetObjectRetention,
            ("PUT", "retention") => Self::PutObjectRetention,
            ("GET", "legal-hold") => Self::GetObjectLegalHold,
            ("PUT", "legal-hold") => Self::PutObjectLegalHold,
            ("GET", "annotation") => Self::GetObjectAnnotation,
            ("PUT", "annotation") => Self::PutObjectAnnotation,
            ("DELETE", "annotation") => Self::DeleteObjectAnnotation,
            ("GET", "attributes") => Self::GetObjectAttributes,
            ("GET", "torrent") => Self::GetObjectTorrent,
            ("POST", "restore") => Self::RestoreObject,
            ("POST", "select") => Self::SelectObjectContent,
            ("PUT", "encryption") => Self::UpdateObjectEncryption,
            _ => return None,
        })
    }

    /// Whether it can change what a GET or HEAD of the object that it names returns.
    pub fn changes_object(self) -> bool {
        use Operation::*;
        matches!(
            self,
            PutObject | CopyObject | DeleteObject | CompleteMultipartUpload | RestoreObject
        ) || matches!(
            self,
            PutObjectTagging | DeleteObjectTagging | PutObjectAcl | UpdateObjectEncryption
        ) || matches!(
            self,
            PutObjectRetention | PutObjectLegalHold | PutObjectAnnotation | DeleteObjectAnnotation
        )
    }

    /// Whether its request body is an object's data, of any size, and not a small document.
    pub fn uploads_data(self) -> bool {
        matches!(self, Self::PutObject | Self::UploadPart)
    }
}
