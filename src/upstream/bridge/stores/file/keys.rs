//! Which keys a tree of files can hold.

use crate::s3::Error;
use crate::upstream::bridge::errors::invalid_key;

/// The file in `directory/` that is the object `directory/`.
pub const MARKER: &str = ".nearside-folder";
const MAX_NAME: usize = 255;
const MAX_KEY: usize = 1024;

/// Whether `name` is one step down.
pub fn is_plain_name(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && !name.contains(['/', '\0'])
}

/// The directories above a key's file, and the file's name.
pub fn split(key: &str) -> (Vec<&str>, &str) {
    let mut directories: Vec<_> = key.split('/').collect();
    let name = directories.pop().filter(|name| !name.is_empty()).unwrap_or(MARKER);
    (directories, name)
}

pub fn check_key(key: &str) -> Result<(), Error> {
    for name in key.strip_suffix('/').unwrap_or(key).split('/') {
        if !is_plain_name(name) {
            return Err(invalid_key(
                "a file's path has no empty, `.` or `..` segment, and no NUL",
            ));
        }
        if name.len() > MAX_NAME || key.len() > MAX_KEY {
            return Err(invalid_key("a file's name has 255 bytes at most"));
        }
        if name.eq_ignore_ascii_case(MARKER) {
            return Err(invalid_key("the name .nearside-folder is reserved for folder markers"));
        }
    }
    Ok(())
}
