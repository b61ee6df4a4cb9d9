//! Encodes a call and its reply as one CBOR frame each, on a libp2p request-response stream.
//!
//! *Codec* here is libp2p's word for that encoding, and not the compression of tensors.

use std::io;

use futures::{AsyncRead, AsyncWrite};
use libp2p::{StreamProtocol, request_response};
use tokio_util::compat::{FuturesAsyncReadCompatExt, FuturesAsyncWriteCompatExt};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::{Call, Reply};

#[derive(Clone, Default)]
pub(crate) struct CallCodec;

impl request_response::Codec for CallCodec {
    type Protocol = StreamProtocol;
    type Request = Call;
    type Response = Reply;

    async fn read_request<T>(&mut self, _: &StreamProtocol, io: &mut T) -> io::Result<Call>
    where
        T: AsyncRead + Unpin + Send,
    {
        Cbor.read(&mut io.compat()).await
    }

    async fn read_response<T>(&mut self, _: &StreamProtocol, io: &mut T) -> io::Result<Reply>
    where
        T: AsyncRead + Unpin + Send,
    {
        Cbor.read(&mut io.compat()).await
    }

    async fn write_request<T>(
        &mut self,
        _: &StreamProtocol,
        io: &mut T,
        call: Call,
    ) -> io::Result<()>
    where
        T: AsyncWrite + Unpin + Send,
    {
        Cbor.write(&mut io.compat_write(), &call).await
    }

    async fn write_response<T>(
        &mut self,
        _: &StreamProtocol,
        io: &mut T,
        reply: Reply,
    ) -> io::Result<()>
    where
        T: AsyncWrite + Unpin + Send,
    {
        Cbor.write(&mut io.compat_write(), &reply).await
    }
}
