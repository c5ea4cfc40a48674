//! Readers, writers and streams under a deadline.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_core::Stream;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::Deadline;
use crate::{Stop, internal::Alarm};

pin_project_lite::pin_project! {
    /// An `AsyncRead`, `AsyncWrite` or `Stream` under a deadline, from [`Deadline::bound`].
    ///
    /// Once the deadline ends, I/O fails with an error that wraps the [`Stop`]: its kind is
    /// `TimedOut`, or `ConnectionAborted` after a cancellation. A stream yields `Ok(item)` until
    /// then, then one `Err(stop)`, then ends.
    pub struct Bounded<T> {
        #[pin]
        inner: T,
        deadline: Deadline,
        // One for each direction, since the halves of a split stream wait in different tasks.
        reading: Alarm,
        writing: Alarm,
        stream_ended: bool,
    }
}

impl<T> Bounded<T> {
    pub(super) fn new(deadline: Deadline, inner: T) -> Self {
        let (reading, writing) = (Alarm::default(), Alarm::default());
        Self { inner, deadline, reading, writing, stream_ended: false }
    }

    /// Takes the deadline off.
    pub fn into_inner(self) -> T {
        self.inner
    }

    fn read<'a, R>(
        self: Pin<&'a mut Self>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&'a mut T>, &mut Context<'_>) -> Poll<R>,
    ) -> Poll<Result<R, Stop>> {
        let this = self.project();
        race(this.deadline, this.reading, cx, |cx| poll(this.inner, cx))
    }

    fn write<R>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut T>, &mut Context<'_>) -> Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        let this = self.project();
        race(this.deadline, this.writing, cx, |cx| poll(this.inner, cx)).map(into_io)
    }
}

fn race<R>(
    deadline: &Deadline,
    alarm: &mut Alarm,
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<R>,
) -> Poll<Result<R, Stop>> {
    // A source that is always ready would never reach the alarm.
    deadline.check()?;
    match poll(cx) {
        Poll::Ready(output) => Poll::Ready(Ok(output)),
        Poll::Pending => alarm.poll(deadline.at, deadline, cx).map(Err),
    }
}

fn into_io<R>(outcome: Result<io::Result<R>, Stop>) -> io::Result<R> {
    outcome.unwrap_or_else(|stop| match stop {
        // Not `Interrupted`, which readers take as a sign to try again.
        Stop::Cancelled => Err(io::Error::new(io::ErrorKind::ConnectionAborted, stop)),
        _ => Err(io::Error::new(io::ErrorKind::TimedOut, stop)),
    })
}

impl<T: AsyncRead> AsyncRead for Bounded<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.read(cx, |inner, cx| inner.poll_read(cx, buf)).map(into_io)
    }
}

impl<T: AsyncBufRead> AsyncBufRead for Bounded<T> {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        self.read(cx, T::poll_fill_buf).map(into_io)
    }

    fn consume(self: Pin<&mut Self>, amount: usize) {
        self.project().inner.consume(amount);
    }
}

impl<T: AsyncWrite> AsyncWrite for Bounded<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |inner, cx| inner.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, |inner, cx| inner.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, T::poll_flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(cx, T::poll_shutdown)
    }
}

impl<T: Stream> Stream for Bounded<T> {
    type Item = Result<T::Item, Stop>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.stream_ended {
            return Poll::Ready(None);
        }
        let item = ready!(self.as_mut().read(cx, T::poll_next)).transpose();
        *self.project().stream_ended = !matches!(item, Some(Ok(_)));
        Poll::Ready(item)
    }
}
