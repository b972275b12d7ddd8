//! Objects' bytes. All are made once, so that a seed neither generates nor hashes any.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use parquet::data_type::Int64Type;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

pub const LARGEST: u64 = 10 << 20;
const NOISE_VARIANTS: u64 = 1 << 20;
pub const COLUMNS: usize = 4;
const ROW_GROUPS: usize = 3;
/// Files of about 4, 60 and 580 KB.
const ROWS_IN_GROUP: [usize; 3] = [30, 600, 6000];
/// Files of each size, which differ in their values alone.
const PARQUET_VARIANTS: usize = 4;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; (NOISE_VARIANTS + LARGEST) as usize];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// From the smallest to the largest.
static PARQUET_FILES: LazyLock<Vec<ParquetFile>> = LazyLock::new(|| {
    (0..ROWS_IN_GROUP.len() * PARQUET_VARIANTS)
        .map(|number| ParquetFile::new(ROWS_IN_GROUP[number / PARQUET_VARIANTS], number as u64))
        .collect()
});

/// A stretch of noise that starts at `variant`, or, past the noise's variants, a Parquet file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Content {
    variant: u64,
    pub size: u64,
}

impl Content {
    pub fn noise(size: u64) -> Self {
        let variant = fastrand::u64(..NOISE_VARIANTS);
        Self { variant, size }
    }

    /// One of the largest files that are within `limit`, or else of the smallest.
    pub fn parquet(limit: u64) -> Self {
        let fits = |files: &[ParquetFile]| files[0].data.len() as u64 <= limit;
        let size_class = PARQUET_FILES.chunks(PARQUET_VARIANTS).rposition(fits).unwrap_or(0);
        let number = size_class * PARQUET_VARIANTS + fastrand::usize(..PARQUET_VARIANTS);
        Self {
            variant: NOISE_VARIANTS + number as u64,
            size: PARQUET_FILES[number].data.len() as u64,
        }
    }

    pub fn as_parquet(self) -> Option<&'static ParquetFile> {
        PARQUET_FILES.get(self.variant.checked_sub(NOISE_VARIANTS)? as usize)
    }

    pub fn bytes(self, span: Range<u64>) -> Bytes {
        let data = match self.as_parquet() {
            Some(file) => &file.data[..],
            None => &NOISE[self.variant as usize..],
        };
        Bytes::from_static(&data[span.start as usize..span.end as usize])
    }

    pub fn etag(self) -> String {
        format!("\"{}x{}\"", self.variant, self.size)
    }

    pub fn of_etag(etag: &str) -> Option<Self> {
        let (variant, size) = etag.trim_matches('"').split_once('x')?;
        Some(Self {
            variant: variant.parse().ok()?,
            size: size.parse().ok()?,
        })
    }
}

pub struct ParquetFile {
    data: Vec<u8>,
    /// By row group, then by column.
    pub chunks: Vec<Vec<Range<u64>>>,
}

impl ParquetFile {
    fn new(rows_in_group: usize, seed: u64) -> Self {
        let columns = Vec::from_iter((0..COLUMNS).map(|column| format!("required int64 c{column};")));
        let schema = parse_message_type(&format!("message t {{ {} }}", columns.join(" "))).unwrap();
        let properties = WriterProperties::builder()
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .build();
        let mut data = Vec::new();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut writer = SerializedFileWriter::new(&mut data, Arc::new(schema), Arc::new(properties)).unwrap();
        for _ in 0..ROW_GROUPS {
            let mut group = writer.next_row_group().unwrap();
            while let Some(mut column) = group.next_column().unwrap() {
                let values = Vec::from_iter((0..rows_in_group).map(|_| random.i64(..)));
                column.typed::<Int64Type>().write_batch(&values, None, None).unwrap();
                column.close().unwrap();
            }
            group.close().unwrap();
        }
        let mut chunks = Vec::new();
        for group in writer.close().unwrap().row_groups() {
            let ranges = group.columns().iter().map(|column| column.byte_range());
            chunks.push(ranges.map(|(start, length)| start..start + length).collect());
        }
        Self { data, chunks }
    }
}
