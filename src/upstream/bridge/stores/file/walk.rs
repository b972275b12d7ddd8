//! Walks a bucket's tree in the order of its keys. All of this blocks.

use std::io;
use std::time::Duration;

use super::bucket::Bucket;
use super::directory::{Directory, Kind};
use super::keys::{MARKER, check_key};
use super::order::Order;
use super::tree::{enter, holds_object};
use crate::upstream::bridge::page::Page;

pub struct Walk<'a> {
    bucket: &'a Bucket,
    order: &'a Order,
    page: Page,
    unsettled_for: Duration,
}

impl<'a> Walk<'a> {
    /// The filled page, and how long the youngest file on it takes to settle.
    pub fn fill(bucket: &'a Bucket, order: &'a Order, page: Page) -> io::Result<(Page, Duration)> {
        let mut walk = Self {
            bucket,
            order,
            page,
            unsettled_for: Duration::ZERO,
        };
        let prefix = walk.page.prefix.clone();
        let path = prefix.trim_end_matches(|character| character != '/');
        if let Some(folder) = bucket.folder.descend(&path.split_terminator('/').collect::<Vec<_>>())? {
            walk.visit(&folder, path)?;
        }
        Ok((walk.page, walk.unsettled_for))
    }

    fn visit(&mut self, folder: &Directory, path: &str) -> io::Result<()> {
        let prefix = self.page.prefix.strip_prefix(path).unwrap_or_default().to_owned();
        let floor = self.page.floor();
        let mut from = match floor.strip_prefix(path) {
            Some(rest) => rest.split_inclusive('/').next().unwrap_or_default().to_owned(),
            None if floor.as_str() < path => String::new(),
            None => return Ok(()),
        };
        let is_continued = self.page.is_continued && floor.starts_with(path);
        loop {
            let window = self.order.window(folder, &prefix, &from, is_continued)?;
            let mut last = "";
            for name in window.names_from(&from) {
                if self.page.is_truncated || !name.starts_with(&prefix) {
                    return Ok(());
                }
                self.offer(folder, name, &[path, name].concat())?;
                last = name;
            }
            if window.is_last || self.page.is_truncated {
                return Ok(());
            }
            from = format!("{last}\0");
        }
    }

    fn offer(&mut self, folder: &Directory, name: &str, key: &str) -> io::Result<()> {
        if check_key(key).is_err() {
            return Ok(());
        }
        if let Some(name) = name.strip_suffix('/') {
            if self.page.wants_below(key)
                && let Some(child) = enter(folder, name)?
            {
                if self.page.group_of(key).is_none() {
                    self.visit(&child, key)?;
                } else if holds_object(&child, key, &|link| Ok(self.bucket.stamp_of(link)?.is_some()))? {
                    self.page.offer(key, None);
                }
            }
        } else if self.page.wants(key) {
            let name = if name.is_empty() { MARKER } else { name };
            let look = || {
                let stamp = match folder.stamp_of(name)? {
                    Some(stamp) if stamp.kind == Kind::Link => self.bucket.stamp_of(key)?,
                    other => other.filter(|stamp| stamp.kind == Kind::File),
                };
                Ok(stamp.map(|stamp| ((), stamp)))
            };
            if let Some(((), stamp, object)) = self.bucket.describe(key, look)? {
                self.unsettled_for = self.unsettled_for.max(stamp.unsettled_for());
                self.page.offer(key, Some(object.summary));
            }
        }
        Ok(())
    }
}
