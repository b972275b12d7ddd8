//! Tells data from the files with which programs coordinate: locks, commit logs and pointers.
//!
//! `explain` may propose a longer age only for data. Any program can invent a lock or a log, so those cannot be listed.
//! The rule here goes the other way: an object is data only if its name says that it holds data, and it is numbered
//! like one of a set, or large. `train/0042.jpg` is data. `latest.json`, `locks/5f3a` and `0007.manifest` are not,
//! whatever their size. A format that is missing here costs a piece of advice, and never a commit.

use crate::cache::is_commit_log;

/// Pictures, sound and video. Nothing else is kept in these formats, so such a name needs no number.
#[rustfmt::skip]
const MEDIA: &[&str] = &[
    "jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "jp2", "dcm", "wav", "flac", "mp3", "ogg", "opus", "mp4",
    "mkv", "webm",
];
/// Tables, records, arrays, model weights and archives.
#[rustfmt::skip]
const RECORDS: &[&str] = &[
    "parquet", "parq", "pq", "orc", "avro", "arrow", "feather", "lance", "csv", "tsv", "jsonl", "ndjson", "tfrecord",
    "tfrecords", "mds", "warc", "npy", "npz", "h5", "hdf5", "h5ad", "nc", "nc4", "grib2", "fits", "nii", "safetensors",
    "gguf", "onnx", "pt", "pth", "tar", "tgz", "zip",
];
/// Programs keep their state in these formats too, so it takes one more sign to tell data.
const TEXT: &[&str] = &["json", "txt", "log"];
const COMPRESSIONS: &[&str] = &["gz", "zst", "bz2", "xz", "lz4", "snappy"];

/// From this size on, an object in a format for data needs neither a number nor others like it.
pub const LARGE: u64 = 1 << 20;
/// The least size of an object whose extension does not vouch for it. Locks and pointers are smaller.
const BULKY: u64 = 4 << 10;

pub const NUMBER: &str = "[0-9]";
/// By Hadoop's convention, a name that starts with `_` or `.` is a program's own and holds no data.
pub const ANY_VISIBLE: &str = "[!_.]*";
/// Iceberg's manifests and manifest lists. They lie beside its pointers, but each is written once, like its data.
pub const ICEBERG_MANIFESTS: [&str; 2] = ["*-m[0-9]*.avro", "snap-[0-9]*.avro"];

/// If the object at `key` looks like data, a glob for file names like its own: `part-[0-9]*.csv` for `t/part-7.csv`.
pub fn file_glob(key: &str, size: u64) -> Option<String> {
    if is_commit_log(key) || key.split('/').any(is_hidden) {
        return None;
    }
    let (directory, file) = key.rsplit_once('/').unwrap_or(("", key));
    let (rest, last) = split_extension(file);
    let is_compressed = is_one_of(COMPRESSIONS, last);
    let (stem, format) = if is_compressed {
        split_extension(rest)
    } else {
        (rest, last)
    };
    let is_partitioned = directory.rsplit('/').next().is_some_and(is_partition) || has_date(directory);
    let is_data_format = is_one_of(MEDIA, format)
        || is_one_of(RECORDS, format)
        || is_one_of(TEXT, format) && (is_compressed || is_partitioned && size >= BULKY)
        || format == "bin" && size >= BULKY;
    if !is_data_format {
        let is_placed_like_data = is_chunk(directory, file) || is_partitioned && !file.contains('.');
        if is_placed_like_data && size >= BULKY {
            return glob_without_extension(file);
        }
        return None;
    }
    let extension = &file[stem.len()..];
    if extension == ".avro" && stem.rsplit_once("-m").is_some_and(|(_, end)| is_number(end)) {
        Some(ICEBERG_MANIFESTS[0].to_owned())
    } else if let Some(start) = before_number(stem) {
        Some(format!("{}{NUMBER}*{extension}", escape(start)))
    } else if is_one_of(MEDIA, format) {
        Some(format!("{ANY_VISIBLE}{extension}"))
    } else if size >= LARGE && !is_one_of(TEXT, format) && !names_the_newest(stem) {
        // A wildcard would also cover a pointer such as `latest.csv`.
        Some(escape(file))
    } else {
        None
    }
}

/// A glob for directories like this one: `day=*` for `day=7`, `class[0-9]*` for `class3`, and else the name itself.
pub fn directory_glob(name: &str) -> String {
    if let Some((column, _)) = name.split_once('=') {
        format!("{}=*", escape(column))
    } else if let Some(start) = before_number(name) {
        format!("{}{NUMBER}*", escape(start))
    } else {
        escape(name)
    }
}

/// Whether a directory is named as Hive names a partition, such as `day=7`.
pub fn is_partition(name: &str) -> bool {
    name.contains('=') && !is_hidden(name)
}

/// `text` as a glob that matches only itself, also between braces.
pub fn escape(text: &str) -> String {
    globset::escape(text).replace('\\', "\\\\").replace(',', "[,]")
}

/// With no extension to end on, the glob ends as the name does, so that it does not cover `7.lock` beside `7`.
fn glob_without_extension(file: &str) -> Option<String> {
    const HEX: &str = "[0-9a-f]";
    let is_hex = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    match file.as_bytes() {
        [b'0'..=b'9'] => Some(NUMBER.to_owned()),
        [b'0'..=b'9', .., a, b, c, d] if [a, b, c, d].into_iter().all(is_hex) => {
            Some(format!("{NUMBER}*{}", HEX.repeat(4)))
        }
        [b'0'..=b'9', .., b'0'..=b'9'] => Some(format!("{NUMBER}*{NUMBER}")),
        _ => None,
    }
}

/// Zarr names a chunk by its coordinates: `c/3/0` in version 3, and `3.0` or `3/0` in version 2.
fn is_chunk(directory: &str, file: &str) -> bool {
    let array = directory.rsplit('/').find(|name| !is_number(name));
    let is_in_zarr = array == Some("c") || directory.split('/').any(|name| name.ends_with(".zarr"));
    file.split('.').all(is_number) && (file.contains('.') || is_in_zarr)
}

/// Whether the directory's name, or its last few, spell a date: `2026-01-31` or `2026/01/31`.
fn has_date(directory: &str) -> bool {
    let numbers = directory.rsplit(['/', '-']).take_while(|part| is_number(part));
    let is_year = |part: &str| part.len() == 4 && (part.starts_with("19") || part.starts_with("20"));
    numbers.skip(1).any(is_year)
}

/// A name such as `latest.parquet` stands for whatever was written last, so it is a pointer even if it holds the data.
fn names_the_newest(stem: &str) -> bool {
    let mut words = stem.split(['-', '_', '.']);
    words.any(|word| is_one_of(&["latest", "last", "current"], word))
}

fn is_hidden(name: &str) -> bool {
    name.starts_with(['_', '.'])
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn before_number(name: &str) -> Option<&str> {
    let (start, _) = name.split_once(|each: char| each.is_ascii_digit())?;
    Some(start)
}

fn split_extension(file: &str) -> (&str, &str) {
    file.rsplit_once('.').unwrap_or((file, ""))
}

fn is_one_of(words: &[&str], word: &str) -> bool {
    words.iter().any(|each| each.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_gets_a_glob_for_names_like_its_own() {
        for (key, size, glob) in [
            ("images/class3/00042.jpg", 900, "[0-9]*.jpg"),
            ("birds/auk.JPG", 900, "[!_.]*.JPG"),
            ("shards/train-000007.tar", LARGE, "train-[0-9]*.tar"),
            ("logs/2026/01/02/03.json.gz", 900, "[0-9]*.json.gz"),
            ("logs/2026/01/02/03.json", BULKY, "[0-9]*.json"),
            ("granule.h5", LARGE, "granule.h5"),
            ("climate/c/10/1/0", BULKY, "[0-9]"),
            ("climate/rain/10.1.0", BULKY, "[0-9]*[0-9]"),
            ("hive/day=01/000000_0", BULKY, "[0-9]*[0-9]"),
        ] {
            assert_eq!(file_glob(key, size).as_deref(), Some(glob), "{key}");
        }
    }

    #[test]
    fn locks_logs_and_pointers_are_no_data_at_any_size() {
        for key in [
            "repo/locks/5f3a",
            "repo/index/0a1b2c3d",
            "db/manifest/00000000000000000007.manifest",
            "db/wal/00000000000000000007.sst",
            "orders/snapshot/snapshot-7",
            "job/offsets/7",
            "job/sources/0/7",
            "job/state/0/1/7.delta",
            "env=prod/terraform.tfstate",
            "env=prod/terraform.tfstate.tflock",
            "store/refs/branch.main/ref.json",
            "kopia.repository",
            "xn0_0a1b2c3d-s0a1b-c1",
            "t/.hoodie/20260101000000.commit",
            "t/_delta_log/00000000000000000010.checkpoint.parquet",
            "t/_own_log/7.parquet",
            "t/metadata/v2.metadata.json.gz",
            "lake/catalog.ducklake",
            "t/day=1/latest.json",
            "t/latest.json.gz",
            "run/model_latest.pt",
            "leases/worker-1.json",
            "log/00000007.json",
        ] {
            assert_eq!([20, 64 * LARGE].map(|size| file_glob(key, size)), [None, None], "{key}");
        }
        for key in ["t/owner.csv", "t/head.parquet", "leases/1.bin", "queue/shard=1/7"] {
            assert_eq!(file_glob(key, 200), None, "{key}");
        }
    }
}
