//! Opens connections: TCP, through the environment's proxy if it names one, and TLS.

use std::future::{Ready, ready};
use std::io::{self, IoSlice};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, bail};
use http::Uri;
use http::uri::Scheme;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tower_service::Service;

use super::endpoint::Origin;
use super::tls::Trust;

/// Keeps NAT gateways from forgetting a connection that waits for a long copy.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Dialer {
    tcp: HttpConnector,
    proxies: Matcher,
    trust: Trust,
}

impl Dialer {
    pub fn new(ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        Ok(Self {
            tcp,
            proxies: Matcher::from_env(),
            trust: Trust::new(ca_file)?,
        })
    }

    /// Also gives the proxy, if the socket ends there: plain HTTP is handed to a proxy, not tunnelled through it.
    pub async fn dial(&self, origin: &Origin) -> anyhow::Result<(Socket, Option<Intercept>)> {
        let url = origin.url("/")?;
        let Some(proxy) = self.proxies.intercept(&url) else {
            return Ok((Socket::new(self.open(&url).await?), None));
        };
        let through = || format!("through the proxy {}", proxy.uri().host().unwrap_or_default());
        let stream = self.open(proxy.uri()).await.with_context(through)?;
        if origin.scheme == Scheme::HTTP {
            return Ok((Socket::new(stream), Some(proxy)));
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), Opened(Some(stream)));
        if let Some(auth) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(auth.clone());
        }
        let stream = tunnel.call(url.clone()).await.with_context(through)?.into_inner();
        Ok((Socket::new(self.secure(stream, &url).await?), None))
    }

    async fn open(&self, url: &Uri) -> anyhow::Result<Box<dyn Stream>> {
        let connect = || async { anyhow::Ok(Box::new(self.tcp.clone().call(url.clone()).await?.into_inner())) };
        match url.scheme_str() {
            Some("http") => Ok(connect().await?),
            Some("https") => self.secure(connect().await?, url).await,
            _ => bail!("only http:// and https:// proxies are supported"),
        }
    }

    async fn secure(&self, stream: impl Stream + 'static, url: &Uri) -> anyhow::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned())?;
        Ok(Box::new(
            self.trust
                .connector()
                .await?
                .connect(name, stream)
                .await
                .context("TLS")?,
        ))
    }
}

/// Lends `Tunnel` a connection that is already open.
struct Opened(Option<Box<dyn Stream>>);

impl Service<Uri> for Opened {
    type Response = TokioIo<Box<dyn Stream>>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        ready(
            self.0
                .take()
                .map(TokioIo::new)
                .ok_or(io::ErrorKind::NotConnected.into()),
        )
    }
}

/// A stream whose writes hang where they would fail. A store that refuses an upload may answer and close at once,
/// and hyper would report the failed write and drop the answer. Reading finds the answer, or the end.
pub struct Socket {
    stream: Box<dyn Stream>,
    is_broken: bool,
}

impl Socket {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            is_broken: false,
        }
    }

    fn write<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut dyn Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if !self.is_broken {
            match write(Pin::new(&mut *self.stream), cx) {
                Poll::Ready(Err(_)) => self.is_broken = true,
                outcome => return outcome,
            }
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.write(cx, |stream, cx| stream.poll_write(cx, data))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |stream, cx| stream.poll_write_vectored(cx, data))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, |stream, cx| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
