//! One version of an object. Every byte read through it belongs to that version.

use std::sync::Arc;

use super::name_ref::NameRef;
use super::requester::Asker;
use super::tuning::{HEAVIEST_HIT, LARGEST_SURVEYED, READER_MEMORY};
use crate::cache::base::span::{self, BLOCK, Span};
use crate::cache::blocks::block::{Block, Source};
use crate::cache::blocks::map::{BlockMap, Slot};
use crate::cache::names::lookup::CachedHead;
use crate::cache::names::openings::NamedBy;
use crate::cache::tiers::hybrid::Tiers;
use crate::s3::{Body, Head, Name};

#[derive(Clone)]
pub struct PinnedVersion {
    pub handle: NameRef,
    pub(super) cached: Arc<CachedHead>,
}

impl PinnedVersion {
    pub fn name(&self) -> &Name {
        self.handle.name()
    }

    pub fn head(&self) -> &Head {
        &self.cached.head
    }

    pub fn size(&self) -> u64 {
        self.cached.head.version.size
    }

    /// Tells this version of this name from all others.
    pub fn id(&self) -> u64 {
        self.blocks().id.version
    }

    /// Whether every byte is in a tier. A very large object counts as not cached, since telling would take long.
    pub fn is_cached(&self) -> bool {
        self.size() <= LARGEST_SURVEYED && self.lacking(&(0..self.size())) == 0
    }

    /// How many bytes of `span` no tier has yet.
    pub fn lacking(&self, span: &Span) -> u64 {
        self.tiers().lacking(self.blocks(), span)
    }

    /// Whether every byte of `span` is in a tier or on its way.
    pub fn expects(&self, span: &Span) -> bool {
        self.tiers().gaps(self.blocks(), span).is_empty()
    }

    /// The body, if all of `span` is in memory or, for a short one, in the page cache. Such a body needs no
    /// `Reader`, and so no admission.
    pub fn try_at_once(&self, span: &Span) -> Option<Body> {
        if span.is_empty() {
            return Some(Body::Empty);
        }
        if span::length(span) > READER_MEMORY {
            return None;
        }
        let block_at = |offset| match self.blocks().slot_at(offset) {
            Some(Slot::Here(block)) => Some(block),
            None if span::length(span) < BLOCK => self.tiers().read_page_cache(self.blocks(), &(offset..span.end)),
            _ => None,
        };
        let first = block_at(span.start)?;
        let mut end = first.span().end;
        if end >= span.end {
            return Some(Body::Whole(self.serve(&first, span, None)));
        }
        let mut weight = u64::from(first.weight);
        let mut blocks = vec![(span.start, first)];
        while end < span.end {
            if weight >= HEAVIEST_HIT {
                return None;
            }
            let block = block_at(end)?;
            weight += u64::from(block.weight);
            let start = std::mem::replace(&mut end, block.span().end);
            blocks.push((start, block));
        }
        let pieces = blocks
            .iter()
            .map(|(start, block)| self.serve(block, &(*start..span.end), None));
        Some(Body::from_pieces(pieces.collect()))
    }

    /// Notes that a client's HEAD was answered. No block may be there to keep the name in the catalog, so this does.
    pub fn note_head(&self) {
        self.handle
            .name_to_client(NamedBy::Head, self.handle.cache().time.mark());
        self.handle.retain();
    }

    /// The part of `block` that lies in `wanted`, counted as served from `source` or else from where the block was.
    pub(super) fn serve(&self, block: &Arc<Block>, wanted: &Span, source: Option<Source>) -> bytes::Bytes {
        let (data, found_in) = self.tiers().serve(self.blocks(), block, wanted);
        if self.handle.asker() == Asker::Run {
            return data;
        }
        self.tiers().count_served(source.unwrap_or(found_in), data.len() as u64);
        let read = span::overlap(wanted, &block.span());
        self.handle
            .cache()
            .estimator
            .record(self.blocks().id, read, self.size());
        data
    }

    /// The parts of `span` that are in no tier, and that neither a fill nor a lookup is bringing.
    pub(super) fn gaps(&self, span: &Span) -> Vec<Span> {
        let parts = self.handle.entry.read().not_in_lookups(span, self.size());
        parts
            .iter()
            .flat_map(|part| self.tiers().gaps(self.blocks(), part))
            .collect()
    }

    pub(super) fn tiers(&self) -> &Tiers {
        self.handle.tiers()
    }

    pub(super) fn blocks(&self) -> &Arc<BlockMap> {
        &self.cached.blocks
    }
}
