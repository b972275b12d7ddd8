//! Turns what happened into plans, with no I/O. It first notes the facts, and then asks each predictor.

use super::format::Format;
use super::format::log::{self, LogFile};
use super::known::file::File;
use super::known::listings::{Listings, Place};
use super::known::profile::{Opening, Profile};
use super::plan::{Fetch, Finding, Plan};
use super::predictor::{Means, Observation, Predictor, Read, What, arriving_tail, reads_index};
use super::recent::Recent;
use super::tuning::{LAYOUT_BYTES, STATE_BYTES, WORTH_A_REQUEST};
use super::{across, within};
use crate::cache::{Limits, Moment, dataset};
use crate::config;
use crate::s3::Name;

/// All predictors. Where credit is short, the plans of an earlier one start first.
fn predictors(cache: &config::Cache) -> Vec<Box<dyn Predictor>> {
    vec![
        Box::new(within::index::Index),
        Box::new(within::stream::Streams::new()),
        Box::new(within::dense::Dense::new()),
        Box::new(within::pages::Pages::new()),
        Box::new(within::members::Members::new()),
        Box::new(across::logs::Logs::new()),
        Box::new(across::listed::Listed::new()),
        Box::new(across::shuffled::Shuffled::new(cache)),
        Box::new(across::counted::Counted::new()),
        Box::new(across::tables::Tables::new()),
        // It learns from the plans above which files come next.
        Box::new(within::columns::Columns::new(cache)),
    ]
}

/// A name, and where it lies.
pub struct Location<'a> {
    name: &'a Name,
    pub dataset: &'a str,
    pub place: Option<Place>,
}

impl<'a> Location<'a> {
    /// Notes a read of the object. If it is the first since a listing named the object, gives when that was asked for.
    pub fn first_read_since_listed(&self) -> Option<Moment> {
        let Place { set, position, .. } = self.place.as_ref()?;
        set.unread.lock().open(*position).then_some(set.listed_at)
    }

    pub fn of_prefix(name: &'a Name, dataset: &'a str) -> Self {
        Self {
            name,
            dataset,
            place: None,
        }
    }
}

pub struct Planner {
    predictors: Vec<Box<dyn Predictor>>,
    pub listings: Listings,
    profiles: Recent<Profile>,
    files: Recent<File>,
}

impl Planner {
    pub fn new(cache: &config::Cache) -> Self {
        Self {
            predictors: predictors(cache),
            listings: Listings::new(cache.memory),
            profiles: Recent::new(STATE_BYTES),
            files: Recent::new(LAYOUT_BYTES),
        }
    }

    /// Each predictor's patience, in the order of the numbers that [`Self::plan`] gives them.
    pub fn patience(&self) -> Vec<Option<u32>> {
        self.predictors.iter().map(|each| each.patience()).collect()
    }

    /// Whether this version has been read in parts lately.
    pub fn knows(&self, version: u64) -> bool {
        self.files.contains(version)
    }

    /// The objects that one listing named are read together, so they all count as the listed directory's dataset.
    pub fn locate<'a>(&self, name: &'a Name) -> Location<'a> {
        let (directory, place) = self.listings.find(name).unzip();
        Location {
            name,
            dataset: dataset(directory.unwrap_or(name.as_str())),
            place,
        }
    }

    /// Gives each plan with the number of the predictor that made it.
    pub fn plan(&self, location: &Location<'_>, what: &What<'_>, limits: Limits, means: Means) -> Vec<(usize, Plan)> {
        self.note_query(location, what);
        let profile = self.profiles.with(location.dataset, |profile| {
            self.learn(profile, location, what, limits);
            *profile
        });
        let file = what
            .version()
            .and_then(|version| self.files.with_existing(version, |file| file.facts.clone()))
            .unwrap_or_default();
        let mut planned = Vec::new();
        let mut plans = Vec::new();
        for (number, predictor) in self.predictors.iter().enumerate() {
            let seen = Observation {
                name: location.name,
                what,
                limits,
                dataset: location.dataset,
                profile,
                place: location.place.as_ref(),
                file: &file,
                means,
                planned: &planned,
            };
            predictor.predict(&seen, &mut plans);
            planned.extend(plans.drain(..).map(|plan| (number, plan)));
        }
        for (_, plan) in &planned {
            if let Fetch::Index { version } = plan.fetch {
                self.files.with(version, |file| file.facts.is_index_asked = true);
            }
        }
        planned
    }

    /// Notes a request with which a query begins.
    fn note_query(&self, at: &Location<'_>, what: &What<'_>) {
        let begin = |dataset: &str| self.profiles.with_existing(dataset, Profile::begin_query);
        let table = match what {
            // A listing of one partition begins no query: a backfill lists each in turn, and reads the same of all.
            What::Listed { .. } => match log::listed_table(at.name.key()) {
                None if at.name.as_str().trim_end_matches('/') == at.dataset.trim_end_matches('/') => {
                    begin(at.dataset);
                    None
                }
                table => table,
            },
            What::HeadAnswered | What::Read(_) => {
                let file = LogFile::of(at.name.key());
                file.filter(|file| file.begins_a_query()).map(|file| file.table)
            }
            _ => None,
        };
        if let Some(table) = table {
            // Delta keeps its data files in the table's own directory, and the others in `data/`.
            for directory in ["", "data/"] {
                begin(dataset(&format!("{}/{table}{directory}", at.name.bucket())));
            }
        }
    }

    /// Notes the facts in `what`.
    fn learn(&self, profile: &mut Profile, at: &Location<'_>, what: &What<'_>, limits: Limits) {
        match what {
            What::Read(read) => {
                if read.is_worth_predicting {
                    self.learn_part(profile, at.name, read);
                }
                profile.opening = worthwhile_opening(profile, at, read, limits);
            }
            // The next files' ends may be planned before this read is answered, and a shorter fetch would not do for them.
            What::GetArrived(_) => {
                if let Some(length) = arriving_tail(profile.format_of(at.name), what, at.place.as_ref()) {
                    profile.note_tail_read(length);
                }
            }
            What::Found(Finding::Index { version, index }) => {
                profile.note_index(at.name, index.as_ref());
                if let Some(index) = index {
                    self.files
                        .with(version, |file| file.facts.layout.clone_from(&index.layout));
                }
            }
            _ => {}
        }
    }

    fn learn_part(&self, profile: &mut Profile, name: &Name, read: &Read) {
        let format = profile.format_of(name);
        self.files.with(read.version, |file| {
            if !reads_index(format, read) {
                file.note_data_read(&read.span, read.size, profile.query);
                profile.note_data_read(read.size, file.facts.is_dense);
                return;
            }
            if file.read_by == Some(profile.query) {
                profile.begin_query();
            }
            file.note_index_read();
            if format != Format::Tiled {
                profile.note_tail_read(read.size - read.span.start);
            }
        });
    }
}

/// How this read opens a file, if doing the same ahead of the client would save it time.
fn worthwhile_opening(profile: &Profile, at: &Location<'_>, read: &Read, limits: Limits) -> Option<Opening> {
    let opening = Opening::like(&read.span, read.size, profile.format_of(at.name), read.is_range);
    // After a listing, even the range read that opens an object may rely on `range_max_age`.
    let may_use_range_age = at.place.is_some() && read.is_range && !limits.range_max_age.is_zero();
    let is_large = profile.bytes(opening, read.size) >= WORTH_A_REQUEST;
    (read.allows_an_age || may_use_range_age || is_large).then_some(opening)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::s3::{ByteRange, Listed, Listing, Version};

    fn name(number: u64) -> Name {
        Name::parse(&format!("lake/t/{number:02}.parquet")).unwrap()
    }

    /// Steps 1 and 2 of the example in `mod.rs`.
    #[test]
    fn the_first_file_of_a_listing_brings_its_own_footer_and_the_next_eight() {
        let planner = Planner::new(&config::Cache::default());
        let listed = |number| Listed {
            name: name(number),
            version: Version::new("\"etag\"", 100 << 20),
            modified: None,
            is_in_archive_class: false,
        };
        let page = Listing {
            objects: (0..20).map(listed).collect(),
            directories: Vec::new(),
        };
        planner.listings.add("lake/t/", &page, true, Moment(7));
        let limits = Limits {
            range_max_age: Duration::from_secs(10),
            ..Limits::default()
        };
        let first = name(0);
        let plans = planner.plan(
            &planner.locate(&first),
            &What::GetArrived(ByteRange::Suffix(8)),
            limits,
            Means::default(),
        );

        let footer = |number| Plan::new(name(number), Fetch::Tail(ByteRange::Suffix(64 << 10)));
        let mut expected = Vec::from_iter((0..=8).map(footer));
        for plan in &mut expected[1..] {
            plan.listed_at = Moment(7);
            plan.size = Some(100 << 20);
        }
        assert_eq!(Vec::from_iter(plans.into_iter().map(|(_, plan)| plan)), expected);
    }
}
