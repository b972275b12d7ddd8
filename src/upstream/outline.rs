//! A request apart from its data, which can be shared and sent more than once.

use http::{HeaderMap, Method};

use crate::s3::{Name, Operation, Payload, Query, Request};

pub struct Outline {
    pub operation: Operation,
    pub method: Method,
    pub name: Name,
    pub query: Query,
    pub headers: HeaderMap,
}

impl Outline {
    pub fn split(request: Request) -> (Self, Payload) {
        let Request { operation, method, name, query, headers, payload } = request;
        (Self { operation, method, name, query, headers }, payload)
    }

    /// The request, with no data.
    pub fn to_request(&self) -> Request {
        let (query, headers) = (self.query.clone(), self.headers.clone());
        Request { query, headers, ..Request::new(self.operation, self.method.clone(), self.name.clone()) }
    }
}
