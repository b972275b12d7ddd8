//! What the cache would do with one name, and what it holds of it.

use http::Method;

use super::shared::Proxy;
use crate::cache::{self, LookupError, LookupOptions, NameRef, Terms};
use crate::s3::{Error, Name, Operation, Request, may_store};

/// What the store says of an object now, and what that means for the cache.
pub enum Standing {
    Cacheable {
        size: u64,
        /// Of the current version, in memory or on disk.
        cached_bytes: u64,
        /// It is under a KMS key, and the disk is not known to be encrypted.
        stays_in_memory: bool,
    },
    NoStore,
    /// It is archived, or has no strong ETag.
    Uncacheable,
    Failed(Error),
}

impl Proxy {
    /// Sends a HEAD under the proxy's own identity, since only the current version's bytes count as cached.
    pub async fn inspect(&self, name: &Name) -> Result<Standing, Error> {
        let handle = NameRef::new(self.requester_for(name, Terms::default(), None)?, name);
        let options = LookupOptions {
            limits: handle.limits(),
            ..LookupOptions::default()
        };
        Ok(match cache::find(&handle, &options).await {
            Ok(found) => {
                let size = found.object.size();
                Standing::Cacheable {
                    size,
                    cached_bytes: size - found.object.lacking(&(0..size)),
                    stays_in_memory: self.cache.keeps_off_disk(found.object.head()),
                }
            }
            Err(LookupError::Uncacheable) => {
                let head = Request::new(Operation::HeadObject, Method::HEAD, name.clone());
                if may_store(self.relay(head).await?.headers()) || options.limits.ignore_no_store {
                    Standing::Uncacheable
                } else {
                    Standing::NoStore
                }
            }
            Err(LookupError::Refused(reply) | LookupError::Missing(reply)) => {
                Standing::Failed(Error::from_reply(reply.status(), reply.body()))
            }
            Err(LookupError::Failed(error)) => Standing::Failed(error),
            Err(LookupError::Overloaded) => return Err(Error::slow_down()),
        })
    }
}
