//! Walks a bucket's tree in the order of its keys. All of this blocks.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::bucket::{Bucket, MARKER};
use super::check_key;
use super::folder::{Folder, Kind};
use super::order::Order;
use crate::upstream::bridge::page::Page;
use crate::upstream::bridge::store::is_own;

/// No key of 1,024 bytes lies deeper.
const MAX_DEPTH: usize = 512;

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

    fn visit(&mut self, folder: &Folder, path: &str) -> io::Result<()> {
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

    fn offer(&mut self, folder: &Folder, name: &str, key: &str) -> io::Result<()> {
        if check_key(key).is_err() {
            return Ok(());
        }
        if let Some(name) = name.strip_suffix('/') {
            if self.page.wants_below(key)
                && let Some(child) = enter(folder, name)?
            {
                if self.page.group_of(key).is_none() {
                    self.visit(&child, key)?;
                } else if holds_object(&child, 0)? {
                    self.page.offer(key, None);
                }
            }
        } else if self.page.wants(key) {
            let name = if name.is_empty() { MARKER } else { name };
            let look = || {
                Ok(folder
                    .stamp_of(name)?
                    .filter(|stamp| stamp.kind == Kind::File)
                    .map(|stamp| ((), stamp)))
            };
            if let Some(((), stamp, object)) = self.bucket.describe(key, look)? {
                self.unsettled_for = self.unsettled_for.max(stamp.unsettled_for());
                self.page.offer(key, Some(object.summary));
            }
        }
        Ok(())
    }
}

/// A folder that cannot be read fails the listing, which would otherwise be short, unless it is the file system's own.
fn enter(folder: &Folder, name: &str) -> io::Result<Option<Folder>> {
    match folder.child(name) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && name == "lost+found" => Ok(None),
        other => other,
    }
}

pub fn holds_object(folder: &Folder, depth: usize) -> io::Result<bool> {
    for entry in folder.entries()? {
        let holds = match entry? {
            (name, _) if is_own(&name) => false,
            (_, Kind::File) => true,
            (name, Kind::Folder) if depth < MAX_DEPTH => {
                enter(folder, &name)?.map_or(Ok(false), |child| holds_object(&child, depth + 1))?
            }
            _ => false,
        };
        if holds {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Removes all in `folder` but the bridge's own folder, and fails at anything that is not a tree of empty folders.
pub fn remove_empty_folders(folder: &Folder, depth: usize) -> io::Result<()> {
    for entry in folder.entries()? {
        let (name, _) = entry?;
        if depth == 0 && is_own(&name) {
            continue;
        }
        let child = folder
            .child(&name)?
            .filter(|_| depth < MAX_DEPTH)
            .ok_or(ErrorKind::DirectoryNotEmpty)?;
        remove_empty_folders(&child, depth + 1)?;
        folder.remove_folder(&name)?;
    }
    Ok(())
}
