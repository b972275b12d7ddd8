//! The shapes of the names that clients used for data under one directory, as a few globs.
//!
//! Reads of `t/day=1/part-0.csv` and `t/day=2/part-7.csv` give `t/` the one shape `day=*/part-[0-9]*.csv`. A proposed
//! rule matches these shapes and no other name, so it does not cover a lock that later appears beside the data.

use std::collections::BTreeSet;

use super::data::{ANY_VISIBLE, LARGE, NUMBER, directory_glob, file_glob};
use crate::s3::Name;

const MAX_SHAPES: usize = 12;
const MAX_LENGTH: usize = 200;
/// So many objects, read or listed, make a set.
const ENOUGH_OBJECTS: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// The prefix of a listing.
    Listing,
    /// A partition's name, which clients try as an object's before they list it.
    Partition,
    Object,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    kind: Kind,
    /// A glob that is empty, or ends with a slash.
    directories: String,
    /// Empty unless the shape is an object's.
    file: String,
}

#[derive(Clone, Debug, Default)]
pub struct Shapes {
    shapes: BTreeSet<Shape>,
    /// There were too many, so words in names have given way to wildcards.
    is_widened: bool,
    /// A large object counts as a whole set.
    objects: u64,
    /// The name of one of the objects.
    sample: Option<Name>,
}

impl Shapes {
    /// The directory itself was listed.
    pub fn add_listing(&mut self) {
        self.insert(Shape::of_directory(Kind::Listing));
    }

    /// The directory is a partition, and its name was tried as an object's.
    pub fn add_partition(&mut self) {
        self.insert(Shape::of_directory(Kind::Partition));
    }

    /// Adds an object that lies in or below `directory`. False if it does not look like data.
    pub fn add_object(&mut self, directory: &str, name: &Name, size: u64) -> bool {
        let Some(file) = file_glob(name.key(), size) else {
            return false;
        };
        let Some(between) = name.folder().strip_prefix(directory) else {
            return false;
        };
        self.insert(Shape {
            kind: Kind::Object,
            directories: glob_of_path(between),
            file,
        });
        self.objects += if size >= LARGE { ENOUGH_OBJECTS } else { 1 };
        self.sample.get_or_insert_with(|| name.clone());
        true
    }

    /// The same shapes, with a count of no objects. A repeated request must not count its objects again.
    pub fn uncounted(self) -> Self {
        Self { objects: 0, ..self }
    }

    /// Adds the shapes of the directory at `path` below this one. An empty `path` is this directory.
    pub fn add(&mut self, path: &str, other: &Self) {
        let above = glob_of_path(path);
        for shape in &other.shapes {
            self.insert(Shape {
                directories: format!("{above}{}", shape.directories),
                ..shape.clone()
            });
        }
        self.objects += other.objects;
        if self.sample.is_none() {
            self.sample.clone_from(&other.sample);
        }
    }

    /// The name of one of the objects, if there are enough of them to be a set of data.
    pub fn sample_of_a_set(&self) -> Option<&Name> {
        if self.objects < ENOUGH_OBJECTS {
            return None;
        }
        self.sample.as_ref()
    }

    pub fn sample(&self) -> Option<&Name> {
        self.sample.as_ref()
    }

    pub fn has_objects(&self) -> bool {
        self.sample.is_some()
    }

    pub fn has_objects_in_subdirectories(&self) -> bool {
        self.of_kind(Kind::Object).any(|shape| !shape.directories.is_empty())
    }

    pub fn has_partition(&self) -> bool {
        self.of_kind(Kind::Partition).next().is_some()
    }

    pub fn object_globs(&self) -> Vec<String> {
        let glob = |shape: &Shape| format!("{}{}", shape.directories, shape.file);
        self.of_kind(Kind::Object).map(glob).collect()
    }

    /// Globs for the listings and partitions that lead to objects. Any other directory may be where a lock will appear.
    pub fn listing_globs(&self) -> Vec<String> {
        let mut globs = Vec::new();
        for shape in self.of_kind(Kind::Listing).chain(self.of_kind(Kind::Partition)) {
            let mut objects = self.of_kind(Kind::Object);
            if !objects.any(|object| object.directories.starts_with(&shape.directories)) {
                continue;
            }
            if shape.kind == Kind::Listing {
                globs.push(shape.directories.clone());
            } else if let Some(name) = shape.directories.strip_suffix('/') {
                globs.push(name.to_owned());
            }
        }
        globs
    }

    /// For every directory that any of the other globs reaches into.
    pub fn directory_globs(&self) -> BTreeSet<&str> {
        self.shapes.iter().map(|shape| shape.directories.as_str()).collect()
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Shape> {
        self.shapes.iter().filter(move |shape| shape.kind == kind)
    }

    /// A shape that finds no room is left out, and a rule then covers less.
    fn insert(&mut self, mut shape: Shape) {
        if !self.is_widened && self.shapes.len() == MAX_SHAPES && !self.shapes.contains(&shape) {
            self.is_widened = true;
            for earlier in std::mem::take(&mut self.shapes) {
                self.insert(earlier);
            }
        }
        if self.is_widened {
            shape = shape.widened();
        }
        // A wide glob for objects still ends in a data format's extension. A wide glob for listings has no such end, so
        // it would also match `locks/`.
        let is_too_wide = shape.kind != Kind::Object && shape.directories.contains(ANY_VISIBLE);
        let is_too_long = shape.directories.len() + shape.file.len() > MAX_LENGTH;
        if self.shapes.len() < MAX_SHAPES && !is_too_wide && !is_too_long {
            self.shapes.insert(shape);
        }
    }
}

impl Shape {
    fn of_directory(kind: Kind) -> Self {
        Self {
            kind,
            directories: String::new(),
            file: String::new(),
        }
    }

    /// Turns `auk/img[0-9]*.jpg` into `[!_.]*/[!_.]*[0-9]*.jpg`. Numbers and partitions stay as they are.
    fn widened(self) -> Self {
        let mut directories = String::new();
        for name in self.directories.split_terminator('/') {
            let is_word = !name.starts_with(NUMBER) && !name.ends_with("=*");
            directories.push_str(if is_word { ANY_VISIBLE } else { name });
            directories.push('/');
        }
        let file = match self.file.find(NUMBER) {
            Some(number) if number > 0 => format!("{ANY_VISIBLE}{}", &self.file[number..]),
            _ => self.file,
        };
        Self {
            kind: self.kind,
            directories,
            file,
        }
    }
}

/// `path` is empty, or ends with a slash.
fn glob_of_path(path: &str) -> String {
    let names = path.split_terminator('/');
    names.map(|name| directory_glob(name) + "/").collect()
}
