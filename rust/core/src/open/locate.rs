//! From whatever path a user has to the files of one checkpoint.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::detect::{Kind, detect, unpacked};
use super::reader::{ReadOptions, Reader};
use super::target::Target;
use crate::catalog::Entry;
use crate::formats::{Format, file_names as shards, state_file};
use crate::io::{GZIP_MAGIC, Source};
use crate::store::paths;
use crate::table::has_magic;
use crate::{Cause, Context, Error, Result};

const LISTED_CANDIDATES: usize = 20;

impl Target {
    /// With a `format`, only that one is looked for.
    pub fn locate(given: &Path, format: Option<Format>) -> Result<Self> {
        let (search, path) = (Search { format, follows_state_files: true }, paths::absolute(given)?);
        let found = match search.named(&path)? {
            Some(target) => Some(target),
            None if path.is_dir() => Some(search.folder(&path)?),
            // The pattern is as given, since the working directory's name may hold wildcards.
            None => only(given, joined(search.candidates(&paths::glob(given)?)?, &path))?,
        };
        let target = found.ok_or_else(|| nothing_at(&path))?;
        if let Some(format) = format.filter(|&format| format != target.format) {
            return Err(err!(Format, "it is a {}, not a {format}", target.format)).in_file(&target.path);
        }
        Ok(target)
    }

    /// Exactly these V1 files.
    pub fn listed(files: &[PathBuf]) -> Result<Self> {
        let shards = files.iter().map(|file| paths::absolute(file)).collect::<Result<Vec<_>>>()?;
        if let Some(absent) = shards.iter().find(|file| !file.exists()) {
            return Err(paths::not_found(absent));
        }
        let path = shards.first().ok_or_else(|| err!(InvalidArgument, "the list of files is empty"))?.clone();
        Ok(Self { format: Format::V1, path, shards, preferred: None })
    }

    fn single(format: Format, path: &Path) -> Self {
        let shards = if format == Format::V1 { vec![path.to_owned()] } else { Vec::new() };
        Self { format, path: path.to_owned(), shards, preferred: None }
    }

    fn sharded(shard: &shards::Shard, preferred: Option<usize>) -> Self {
        let shards = (0..shard.count).map(|number| shards::path(&shard.base, number, shard.count)).collect();
        Self { format: Format::V1, path: shard.base.clone(), shards, preferred }
    }

    /// What to pass in order to open this one and no other.
    fn unique_path(&self) -> &Path {
        self.shards.first().unwrap_or(&self.path)
    }
}

/// The latest checkpoint by a folder's state file, as the file names it, if that checkpoint exists.
pub fn latest_checkpoint(state: &Path) -> Result<Option<PathBuf>> {
    Ok(Search { format: None, follows_state_files: true }.latest(state)?.ok().map(|(path, _)| path))
}

#[derive(Clone, Copy)]
struct Search {
    format: Option<Format>,
    /// Not from within one, where two could go round for ever, nor among a folder's logs and backups.
    follows_state_files: bool,
}

impl Search {
    fn allows(&self, format: Format) -> bool {
        self.format.is_none_or(|wanted| wanted == format)
    }

    fn direct(self) -> Self {
        Self { follows_state_files: false, ..self }
    }

    /// A file, or the prefix of a bundle or of shards.
    fn named(&self, path: &Path) -> Result<Option<Target>> {
        // Like TensorFlow, this takes V2 where both versions are there. A stray `.index` hides no file.
        let index = shards::index_path(path);
        if self.allows(Format::V2) && index.is_file() && (!path.exists() || is_table(&index)) {
            return Ok(Some(Target::single(Format::V2, path)));
        }
        match path.metadata() {
            Ok(metadata) if metadata.is_dir() => Ok(None),
            Ok(_) => self.file(path).map(Some),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(Error::io(path, error)),
            Err(_) => {
                // A state file names a V1 set as `<base>-?????-of-<count>`.
                let first = path
                    .file_name()
                    .and_then(OsStr::to_str)
                    .map(|name| name.replace("-?????-of-", "-00000-of-"));
                let pattern = first.and_then(|name| shards::parse(&path.with_file_name(name)));
                let pattern = pattern
                    .filter(|shard| shard.path() != path && shards::prefix_of(&shard.path()).is_none());
                let mut found = shards::list(pattern.as_ref().map_or(path, |shard| &shard.base))?;
                found.retain(|shard| pattern.as_ref().is_none_or(|wanted| wanted.count == shard.count));
                found.sort_by_key(|shard| shard.count);
                found.dedup_by_key(|shard| shard.count);
                only(path, found.iter().map(|shard| Target::sharded(shard, None)).collect())
            }
        }
    }

    fn file(&self, path: &Path) -> Result<Target> {
        let prefix = shards::prefix_of(path);
        if let Some(prefix) = prefix.as_ref().filter(|_| shards::parse(path).is_some()) {
            return if shards::index_path(prefix).exists() {
                Ok(Target::single(Format::V2, prefix))
            } else {
                Err(no_index(prefix))
            };
        }
        let beside =
            match (path.extension().and_then(OsStr::to_str), path.file_name().and_then(OsStr::to_str)) {
                (Some("meta"), _) => self.named(&path.with_extension(""))?,
                (_, Some("saved_model.pb" | "saved_model.pbtxt")) => {
                    self.saved_model(paths::folder_of(path))?
                }
                _ => None,
            };
        if let Some(target) = beside {
            return Ok(target);
        }

        let kind = Source::file(path, false)
            .and_then(|source| unpacked(&source).and_then(|source| detect(&source)).in_file(path));
        match (kind, shards::parse(path), prefix) {
            (Ok(Kind::State), ..) if self.follows_state_files => self.latest(path)?.map(|(_, target)| target),
            (Ok(Kind::State), ..) => {
                Err(err!(Format, "this is a state file, not a checkpoint")).in_file(path)
            }
            (Ok(Kind::Tensors(Format::V2)), _, Some(prefix)) => Ok(Target::single(Format::V2, &prefix)),
            (Ok(Kind::Tensors(Format::V2)), ..) => Err(err!(
                Format,
                "this is a V2 index; it must be named <prefix>.index, unpacked, beside <prefix>.data-*"
            ))
            .in_file(path),
            // The rest of a set may be sound though this shard is not.
            (Err(error), Some(shard), _) if error.kind == crate::Kind::DataLoss => {
                Ok(Target::sharded(&shard, Some(shard.number as usize)))
            }
            (Ok(Kind::Tensors(Format::V1)), Some(shard), _) => {
                Ok(Target::sharded(&shard, Some(shard.number as usize)))
            }
            (Ok(Kind::Tensors(format)), ..) => Ok(Target::single(format, path)),
            // A graph need not start as we expect, and its parser has the last word.
            (Err(error), ..)
                if error.kind == crate::Kind::Format
                    && self.format == Some(Format::Graph)
                    && is_plain(path) =>
            {
                Ok(Target::single(Format::Graph, path))
            }
            (Err(error), ..) => Err(error),
        }
    }

    fn saved_model(&self, folder: &Path) -> Result<Option<Target>> {
        self.named(&folder.join("variables").join("variables"))
    }

    fn folder(&self, folder: &Path) -> Result<Target> {
        if let Some(target) = self.saved_model(folder)? {
            return Ok(target);
        }
        let state = folder.join(state_file::NAME);
        let stale = match state.is_file() && !is_table(&state) {
            true => match self.latest(&state)? {
                Ok((_, target)) => return Ok(target),
                Err(stale) => Some(stale),
            },
            false => None,
        };
        let mut files = paths::list(folder, OsStr::new(""))?;
        files.retain(|file| *file != state || is_table(file));
        files.retain(|file| !file.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"."));
        let found = self.candidates(&files);
        match (stale, found) {
            // Any other checkpoint here might be an earlier step, so none is taken in its place.
            (Some(stale), found) => {
                let mut stale = stale;
                stale.message += &offer(&found.unwrap_or_default());
                Err(stale)
            }
            (None, found) => only(folder, found?)?.ok_or_else(|| {
                err!(Format, "{}: the folder holds no checkpoint or other tensor file", folder.display())
            }),
        }
    }

    /// The state file's checkpoint, or the error that says it is gone.
    fn latest(&self, state: &Path) -> Result<Result<(PathBuf, Target)>> {
        let read = || {
            let source = unpacked(&Source::file(state, false)?)?;
            ensure!(source.size()? <= state_file::MAX_BYTES, Format, "too large for a state file");
            if let Some(kind) = source.foreign_kind() {
                return Err(err!(Format, "the state file is {}", kind.description).because(kind.cause));
            }
            state_file::latest(&source.head(state_file::MAX_BYTES)?)
        };
        let (named, folder) = (read().in_file(state)?, paths::folder_of(state));
        // A path that was written on Windows is absolute too, wherever it is read.
        let is_absolute = named.starts_with(['/', '\\']) || named.get(1..2) == Some(":");
        let (as_written, beside) =
            (folder.join(&named), folder.join(named.rsplit(['/', '\\']).next().unwrap_or(&named)));
        for path in if is_absolute { [beside, as_written] } else { [as_written, beside] } {
            if let Some(target) = self.direct().named(&paths::absolute(&path)?)? {
                return Ok(Ok((path, Target { preferred: None, ..target })));
            }
            let lost_index = nothing_at(&path);
            if lost_index.kind == crate::Kind::DataLoss {
                return Ok(Err(lost_index));
            }
        }
        Ok(Err(err!(DataLoss, "it names the checkpoint {named:?}, which is not there")
            .because(Cause::StaleStateFile)
            .in_file(state)))
    }

    /// The distinct checkpoints among these files or, if there are none, the other tensor files.
    fn candidates(&self, files: &[PathBuf]) -> Result<Vec<Target>> {
        let (mut found, mut failure) = (Vec::<Target>::new(), None);
        let mut seen = std::collections::HashSet::new();
        // Looking into a gzip file means inflating all of it, so those come last and only if needed.
        let is_gzip = |file: &Path| {
            Source::file(file, false).and_then(|at| at.head(3)).is_ok_and(|head| head == GZIP_MAGIC)
        };
        let (zipped, plain): (Vec<_>, Vec<_>) =
            files.iter().filter(|file| file.is_file()).partition(|file| is_gzip(file));
        for (position, file) in plain.iter().chain(&zipped).enumerate() {
            if position == plain.len() && found.iter().any(|target| target.format.is_checkpoint()) {
                break;
            }
            let shard = shards::parse(file).map(|shard| (shard.base, shard.count));
            if shard.as_ref().is_some_and(|set| seen.contains(set)) {
                continue;
            }
            match self.direct().file(file) {
                Ok(target) if self.allows(target.format) => {
                    seen.extend(shard);
                    found.push(Target { preferred: None, ..target });
                }
                Ok(_) => {}
                // A damaged checkpoint may be the one that is meant, so no other is taken in its place.
                Err(error) if error.kind == crate::Kind::DataLoss && position < plain.len() => {
                    return Err(error);
                }
                Err(error) if error.is_interruption() => return Err(error),
                Err(error) if files.len() == 1 || shards::prefix_of(file).is_some() => failure = Some(error),
                Err(_) => {}
            }
        }
        if found.iter().any(|target| target.format.is_checkpoint()) {
            found.retain(|target| target.format.is_checkpoint());
        }
        found.sort_by(|a, b| a.unique_path().cmp(b.unique_path()));
        found.dedup();
        failure.filter(|_| found.is_empty()).map_or(Ok(found), Err)
    }
}

/// TensorFlow takes all the V1 files that a glob matches for shards. They are not if they overlap.
fn joined(found: Vec<Target>, pattern: &Path) -> Vec<Target> {
    let is_lone = |target: &Target| target.format == Format::V1 && target.shards == [target.path.clone()];
    let shards = found.iter().map(|target| target.path.clone()).collect();
    let set = Target { format: Format::V1, path: pattern.to_owned(), shards, preferred: None };
    let fits = |entry: &Entry| entry.problem.is_none() && entry.require_disjoint().is_ok();
    let is_one_save = || {
        let reader = Reader::open(&set, ReadOptions { verify: true, mmap: false });
        reader.is_ok_and(|reader| reader.catalog().is_ok_and(|catalog| catalog.known().iter().all(fits)))
    };
    if found.len() > 1 && found.iter().all(is_lone) && is_one_save() { vec![set] } else { found }
}

fn is_table(path: &Path) -> bool {
    Source::file(path, false).and_then(|source| has_magic(&source)).unwrap_or(false)
}

fn is_plain(path: &Path) -> bool {
    Source::file(path, false).is_ok_and(|source| source.foreign_kind().is_none())
}

fn only(place: &Path, mut found: Vec<Target>) -> Result<Option<Target>> {
    ensure!(
        found.len() <= 1,
        InvalidArgument,
        "{}: there are {} candidates{}",
        place.display(),
        found.len(),
        offer(&found)
    );
    Ok(found.pop())
}

fn offer(found: &[Target]) -> String {
    let names = found.iter().take(LISTED_CANDIDATES).filter_map(|target| target.unique_path().file_name());
    let more = if found.len() > LISTED_CANDIDATES { ", ..." } else { "" };
    let names: Vec<_> = names.map(|name| format!("{name:?}")).collect();
    if names.is_empty() { String::new() } else { format!("; pass one of {}{more}", names.join(", ")) }
}

fn no_index(prefix: &Path) -> Error {
    let index = shards::index_path(prefix);
    let cause = if paths::with_suffix(&index, ".gz").exists() {
        "it is there only as a .gz file: run gunzip on it"
    } else {
        "it was not copied, or a sharded save still needs merge_shards"
    };
    let reason = if paths::with_suffix(&index, ".gz").exists() { Cause::Gzipped } else { Cause::MissingFile };
    err!(DataLoss, "the checkpoint's index is missing; {cause}").because(reason).in_file(&index)
}

fn nothing_at(path: &Path) -> Error {
    let has_data = shards::list(&paths::with_suffix(path, ".data")).is_ok_and(|data| !data.is_empty());
    if has_data || paths::with_suffix(path, ".index.gz").exists() {
        no_index(path)
    } else {
        paths::not_found(path)
    }
}
