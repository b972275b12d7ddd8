//! Recognises readers that go through an object front to back, several at a time too.

use crate::cache::span::{self, RUN, Span};

const MAX_STREAMS: usize = 16;
/// Two adjacent reads happen by chance; three are a pattern. So are two large ones from the object's start.
const READS_TO_TRUST: u32 = 3;
/// The window is this many times what the stream has read, so a reader that stops early wastes little.
const GROWTH: u64 = 4;
const SMALLEST_WINDOW: u64 = 256 << 10;
const LARGEST_WINDOW: u64 = 5 * RUN;

#[derive(Debug, Default)]
pub struct Streams(Vec<Stream>);

#[derive(Debug)]
struct Stream {
    read: Span,
    reads: u32,
    /// Guessed up to here.
    ahead: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Sequence {
    No,
    /// A stream has become long enough to guess for; [`Streams::guess`] starts that.
    Found,
    /// A stream read what was guessed for it.
    Followed,
}

impl Streams {
    /// Notes a read. A stream counts only once it has covered `least` bytes.
    pub fn read(&mut self, span: &Span, least: u64) -> Sequence {
        // Clients with several requests in flight arrive a little out of order within what was guessed.
        let continues = |stream: &Stream| {
            let reach = if stream.ahead > stream.read.end {
                stream.read.end + 4 * span::length(span)
            } else {
                stream.read.end
            };
            (stream.read.start..=reach).contains(&span.start) && span.end > stream.read.end
        };
        let mut stream = match self.0.iter().rposition(continues) {
            Some(position) => self.0.remove(position),
            None => Stream {
                read: span.start..span.start,
                reads: 0,
                ahead: 0,
            },
        };
        (stream.read.end, stream.reads) = (span.end, stream.reads.saturating_add(1));
        let is_download = stream.read.start == 0 && stream.reads == 2 && stream.read.end >= RUN / 8;
        let sequence = match (stream.reads >= READS_TO_TRUST || is_download) && span::length(&stream.read) >= least {
            _ if stream.ahead > span.start => Sequence::Followed,
            true => Sequence::Found,
            false => Sequence::No,
        };
        if self.0.len() == MAX_STREAMS {
            // Random reads beside a stream must not push it out.
            let weakest = self.0.iter().position(|stream| stream.reads == 1).unwrap_or(0);
            self.0.remove(weakest);
        }
        self.0.push(stream);
        sequence
    }

    /// The fetches that fill the window of the stream that read last.
    pub fn guess(&mut self, size: u64) -> Vec<Span> {
        let Some(stream) = self.0.last_mut() else {
            return Vec::new();
        };
        let window = (GROWTH * span::length(&stream.read)).clamp(SMALLEST_WINDOW, LARGEST_WINDOW);
        let (step, mut fetches) = ((window / 3).min(RUN / 2), Vec::new());
        stream.ahead = stream.ahead.max(stream.read.end);
        while stream.ahead < size && stream.ahead + step <= stream.read.end + window {
            let fetch = stream.ahead..span::widen(&(0..stream.ahead + step), size).end;
            stream.ahead = fetch.end;
            fetches.push(fetch);
        }
        fetches
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 256 << 10;

    /// How many of the reads had been guessed, and how many bytes were.
    fn play(starts: impl IntoIterator<Item = u64>) -> (usize, u64) {
        let (mut streams, mut guessed, mut hits) = (Streams::default(), Vec::<Span>::new(), 0);
        for start in starts {
            guessed.sort_by_key(|span| span.start);
            hits += usize::from(span::gaps(&(start..start + STEP), guessed.clone()).is_empty());
            if streams.read(&(start..start + STEP), 0) != Sequence::No {
                guessed.extend(streams.guess(1 << 40));
            }
        }
        (hits, guessed.iter().map(span::length).sum())
    }

    #[test]
    fn each_of_several_readers_is_read_ahead_after_three_reads() {
        let (hits, bytes) = play((0..200).flat_map(|turn| (0..4).map(move |reader| (reader << 30) + turn * STEP)));
        assert_eq!(hits, 4 * 197);
        assert!(bytes <= 4 * (200 * STEP + LARGEST_WINDOW));
    }

    #[test]
    fn random_and_backward_readers_are_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        assert_eq!(play((0..500).map(|_| rng.u64(..1 << 32))), (0, 0));
        assert_eq!(play((0..100).rev().map(|turn| turn * STEP)), (0, 0));
    }
}
