//! From the name of a file or a prefix to the files of one checkpoint.

use super::detect::{Content, detect, unpacked};
use super::safetensors_set;
use super::target::{Target, only};
use crate::formats::file_names::{self, Shard};
use crate::formats::safetensors::names;
use crate::formats::{Format, object_graph, saved_model, state_file, v2};
use crate::io::{Listing, fetch};
use crate::store::Location;
use crate::table::has_magic;
use crate::{Cause, Context, Error, Kind, Result};

/// An index that lists only an object graph is smaller than this.
const BARE_INDEX_BYTES: u64 = 512;

#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub listing: &'a Listing,
    /// With a format, only that one is looked for.
    pub format: Option<Format>,
    /// False for what a state file names, since two could name each other, and for the files of a
    /// folder, where a log or a backup may look like a state file.
    pub follows_state_files: bool,
    /// Whether a safetensors shard stands for its set. One that the user names does not.
    pub joins_shards: bool,
}

/// Which of the two readings of an absolute path in a state file comes first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    /// Its last part beside the state file, so that a copied folder reads itself.
    Beside,
    /// The path as it is written, as in TensorFlow.
    AsWritten,
}

/// The checkpoint that a state file names, and the path by which it was found.
pub struct Latest {
    pub location: Location,
    pub target: Target,
}

impl<'a> Search<'a> {
    pub fn new(listing: &'a Listing, format: Option<Format>) -> Self {
        Self { listing, format, follows_state_files: true, joins_shards: false }
    }

    pub fn allows(&self, format: Format) -> bool {
        self.format.is_none_or(|wanted| wanted == format)
    }

    /// For files that were found, rather than named by the user.
    pub fn without_state_files(self) -> Self {
        Self { follows_state_files: false, joins_shards: true, ..self }
    }

    /// A file, or the prefix of a bundle or of shards.
    pub fn named(&self, location: &Location) -> Result<Option<Target>> {
        // In an object store, this one listing answers the questions that follow.
        let stem = file_names::prefix_of(location).or_else(|| Some(Shard::parse(location)?.base));
        self.listing.learn(&[stem.unwrap_or_else(|| location.clone())])?;

        // Like TensorFlow, this takes V2 where both versions are there. A stray `.index` hides no file.
        let index = file_names::index(location);
        if self.allows(Format::V2)
            && self.listing.is_file(&index)?
            && (!self.listing.is_file(location)? || self.is_table(&index)?)
        {
            return Ok(Some(Target::bundle(location)));
        }
        if self.listing.is_folder(location)? {
            return Ok(None);
        }
        if self.listing.status(location)?.is_some() {
            return self.file(location).map(Some);
        }
        if self.allows(Format::Safetensors)
            && let Some(set) = safetensors_set::at_base(self.listing, location)?
        {
            return Ok(Some(set));
        }
        self.v1_set(location)
    }

    /// `location` is the shards' base or, as a state file has it, `<base>-?????-of-<count>`.
    fn v1_set(&self, location: &Location) -> Result<Option<Target>> {
        let name = location.name().to_string_lossy();
        let first = location.with_name(name.replace("-?????-of-", "-00000-of-"));
        let is_pattern = name.contains("-?????-of-") && file_names::prefix_of(&first).is_none();
        let mut shards = match Shard::parse(&first).filter(|_| is_pattern) {
            Some(wanted) => {
                let all = Shard::list(self.listing, &wanted.base)?;
                all.into_iter().filter(|shard| shard.count == wanted.count).collect()
            }
            None => Shard::list(self.listing, location)?,
        };
        shards.sort_by_key(|shard| shard.count);
        shards.dedup_by_key(|shard| shard.count);
        only(location, shards.iter().map(|shard| Target::sharded(shard, None)).collect())
    }

    /// The checkpoint that a file belongs to.
    pub fn file(&self, file: &Location) -> Result<Target> {
        let shard = Shard::parse(file);
        let prefix = file_names::prefix_of(file);
        if let Some(prefix) = &prefix
            && shard.is_some()
        {
            let has_index = self.listing.status(&file_names::index(prefix))?.is_some();
            return if has_index { Ok(Target::bundle(prefix)) } else { Err(self.no_index(prefix)?) };
        }
        if let Some(target) = self.described_by(file)? {
            return Ok(target);
        }
        if let Some(set) = self.safetensors_set(file)? {
            return Ok(set);
        }

        let content = match (detect(&self.listing.source(file)?, self.format), &shard) {
            // The rest of a set may be sound though this shard is not.
            (Err(error), Some(_)) if error.kind == Kind::DataLoss => Content::Tensors(Format::V1),
            (detected, _) => detected?,
        };
        let refusal = match content {
            Content::State if self.follows_state_files => {
                return Ok(self.latest(file, Precedence::Beside)?.target);
            }
            Content::State => "this is a state file, not a checkpoint",
            Content::Tensors(Format::V2) => match &prefix {
                Some(prefix) => return Ok(Target::bundle(prefix)),
                None => {
                    "this is a V2 index; it must be named <prefix>.index, unpacked, beside <prefix>.data-*"
                }
            },
            Content::Tensors(format) => {
                return Ok(match shard.filter(|_| format == Format::V1) {
                    Some(shard) => Target::sharded(&shard, Some(shard.number as usize)),
                    None => Target::single(format, file),
                });
            }
        };
        Err(err!(Format, "{refusal}").in_file(file.path()))
    }

    fn safetensors_set(&self, file: &Location) -> Result<Option<Target>> {
        match names::base_of_index(file) {
            Some(base) => safetensors_set::indexed(self.listing, file, base).map(Some),
            None if self.joins_shards => {
                safetensors_set::refuse_gzipped_shard(self.listing, file)?;
                safetensors_set::containing(self.listing, file)
            }
            None => Ok(None),
        }
    }

    /// The weights that go with a file that holds only a model's graph.
    fn described_by(&self, file: &Location) -> Result<Option<Target>> {
        if let Some(prefix) = file.without_extension("meta") {
            return self.named(&prefix);
        }
        if ![saved_model::FILE_NAME, "saved_model.pbtxt", "tfhub_module.pb"]
            .iter()
            .any(|name| file.name() == *name)
        {
            return Ok(None);
        }
        let folder = file.folder();
        if let Some(variables) = self.saved_model(&folder)? {
            return Ok(Some(variables));
        }
        let prefix = variables_prefix(&folder);
        if !self.listing.is_file(&file_names::index(&prefix))? && self.has_lost_index(&prefix)? {
            return Err(self.no_index(&prefix)?);
        }
        self.constants(&folder)
    }

    /// A SavedModel's variables, unless it has none and its constants can be read instead.
    pub fn saved_model(&self, folder: &Location) -> Result<Option<Target>> {
        let Some(variables) = self.named(&variables_prefix(folder))? else { return Ok(None) };
        let is_bare = variables.format == Format::V2 && self.has_no_variables(&variables.location)?;
        if is_bare && self.constants(folder)?.is_some() {
            return Ok(None);
        }
        Ok(Some(variables))
    }

    fn constants(&self, folder: &Location) -> Result<Option<Target>> {
        let file = folder.join(saved_model::FILE_NAME);
        let is_there = self.allows(Format::Graph) && self.listing.is_file(&file)?;
        Ok(is_there.then(|| Target::single(Format::Graph, &file)))
    }

    fn has_no_variables(&self, prefix: &Location) -> Result<bool> {
        let index = self.listing.source(&file_names::index(prefix))?;
        if index.stored_size() > BARE_INDEX_BYTES {
            return Ok(false);
        }
        let shards =
            |count| self.listing.shards(&file_names::all_shards(&file_names::data_base(prefix), count));
        match v2::read(&index, shards) {
            Ok(catalog) => {
                Ok(catalog.all().is_ok_and(|all| all.iter().all(|entry| entry.name == object_graph::KEY)))
            }
            // Opening the bundle reports the damage.
            Err(error) if error.is_about_content() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// A checkpoint that is gone is an error with the cause `StaleStateFile` or `MissingFile`.
    pub fn latest(&self, state: &Location, precedence: Precedence) -> Result<Latest> {
        let named = self.read_state(state).in_file(state.path())?;
        let folder = state.folder();
        // Keras names the prefix "dir/" as ".".
        let last_part = named.rsplit(['/', '\\']).next().filter(|&part| part != ".").unwrap_or("");
        let beside = Some(folder.join(last_part));
        let as_written = if named == "." { None } else { folder.follow(&named) };
        // A path that was written on Windows is absolute too, wherever it is read.
        let is_absolute =
            named.starts_with(['/', '\\']) || named.get(1..2) == Some(":") || named.contains("://");
        let beside_first = is_absolute && precedence == Precedence::Beside;
        let readings = if beside_first { [beside, as_written] } else { [as_written, beside] };

        for location in readings.into_iter().flatten() {
            if let Some(target) = self.without_state_files().named(&location)? {
                return Ok(Latest { location, target: Target { preferred: None, ..target } });
            }
            if self.has_lost_index(&location)? {
                return Err(self.no_index(&location)?);
            }
        }
        let error = err!(DataLoss, "it names the checkpoint {named:?}, which is not there");
        Err(error.because(Cause::StaleStateFile).in_file(state.path()))
    }

    fn read_state(&self, state: &Location) -> Result<String> {
        let source = unpacked(&self.listing.source(state)?)?;
        ensure!(source.size()? <= state_file::MAX_BYTES, Format, "too large for a state file");
        if let Some(kind) = source.foreign_kind() {
            return Err(err!(Format, "the state file is {}", kind.description).because(kind.cause));
        }
        state_file::latest(&source.head(state_file::MAX_BYTES)?)
    }

    pub fn is_table(&self, file: &Location) -> Result<bool> {
        let source = self.listing.source(file)?;
        fetch::hold_ends([&*source])?;
        has_magic(&source)
    }

    /// The error for a location that leads to nothing.
    pub fn nothing_at(&self, location: &Location) -> Result<Error> {
        if self.has_lost_index(location)? { self.no_index(location) } else { Ok(location.not_found()) }
    }

    fn has_lost_index(&self, prefix: &Location) -> Result<bool> {
        let has_data = !Shard::list(self.listing, &file_names::data_base(prefix))?.is_empty();
        Ok(has_data || self.has_gzipped_index(prefix)?)
    }

    fn has_gzipped_index(&self, prefix: &Location) -> Result<bool> {
        self.listing.exists(&file_names::index(prefix).with_suffix(".gz"))
    }

    fn no_index(&self, prefix: &Location) -> Result<Error> {
        let (cause, reason) = if self.has_gzipped_index(prefix)? {
            (Cause::Gzipped, "it is there only as a .gz file: run gunzip on it")
        } else {
            (Cause::MissingFile, "it was not copied, or a sharded save still needs merge_shards")
        };
        let error = err!(DataLoss, "the checkpoint's index is missing; {reason}");
        Ok(error.because(cause).in_file(file_names::index(prefix).path()))
    }
}

fn variables_prefix(saved_model: &Location) -> Location {
    saved_model.join("variables").join("variables")
}

/// Whether `Search::latest` failed because the checkpoint that it was sent to is gone.
pub fn is_stale(error: &Error) -> bool {
    matches!(error.cause, Some(Cause::StaleStateFile | Cause::MissingFile | Cause::Gzipped))
}

/// What `tf.train.latest_checkpoint` gives for this state file: nothing, if it or its checkpoint is gone.
pub fn latest_checkpoint(state: &Location) -> Result<Option<Location>> {
    let listing = Listing::new(false);
    if !listing.is_file(state)? {
        return Ok(None);
    }
    match Search::new(&listing, None).latest(state, Precedence::AsWritten) {
        Ok(latest) => Ok(Some(latest.location)),
        Err(error) if is_stale(&error) => Ok(None),
        Err(error) => Err(error),
    }
}
