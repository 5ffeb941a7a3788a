//! An open tensor file of any format.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::bundle;
use super::detect::unpacked;
use super::target::Target;
use crate::catalog::{self, Catalog, Entry};
use crate::engine::{self, Plan, Verify};
use crate::formats::{Format, graph, package, safetensors, v1, v2};
use crate::io::{Bytes, Source, Stamp};
use crate::memory::zeroed;
use crate::tensor::Selection;
use crate::{Context, Error, Kind, Result};

#[derive(Clone, Copy)]
pub struct ReadOptions {
    pub verify: bool,
    pub mmap: bool,
}

pub struct Reader {
    pub format: Format,
    /// The file, or the prefix of several.
    pub path: PathBuf,
    pub files: Vec<Arc<Source>>,
    pub options: ReadOptions,
    pub preferred_shard: Option<usize>,
    /// The preferred V1 shard alone. While it can answer, the others stay unopened.
    preferred: Option<Catalog>,
    whole: OnceBox<Catalog>,
}

impl Reader {
    pub fn open(target: &Target, options: ReadOptions) -> Result<Self> {
        let (format, path) = (target.format, target.path.as_path());
        if format == Format::V2 {
            let (files, catalog) = bundle::open(path, options.mmap)?;
            let reader = Self::unlisted(format, path, files, options);
            reader.whole.get_or_init(|| Box::new(catalog));
            return Ok(reader);
        }
        let files = match &target.shards[..] {
            [] => vec![Source::file(path, options.mmap)?],
            shards => shards.iter().map(|shard| Source::shard(shard, options.mmap)).collect::<Result<_>>()?,
        };
        Self::unlisted(format, path, files, options).list(target.preferred)
    }

    /// Opens the very files that another reader had, as its `files` and their stamps say.
    pub fn reopen(
        target: &Target,
        stamps: &[(PathBuf, Option<Stamp>)],
        options: ReadOptions,
    ) -> Result<Self> {
        let again = |(path, stamp): &(PathBuf, _)| Source::again(path, *stamp, options.mmap);
        let files = stamps.iter().map(again).collect::<Result<_>>()?;
        Self::unlisted(target.format, &target.path, files, options).list(target.preferred)
    }

    fn unlisted(format: Format, path: &Path, files: Vec<Arc<Source>>, options: ReadOptions) -> Self {
        Self {
            format,
            path: path.to_owned(),
            files,
            options,
            preferred_shard: None,
            preferred: None,
            whole: OnceBox::new(),
        }
    }

    /// As in TensorFlow, a preferred shard that is out of range means none.
    fn list(mut self, preferred: Option<usize>) -> Result<Self> {
        self.preferred_shard = preferred.filter(|_| self.format == Format::V1 && self.files.len() > 1);
        let shard = self.preferred_shard.and_then(|position| self.files.get(position..=position));
        self.preferred = shard.and_then(|shard| self.parse(shard).ok());
        if self.preferred.is_none() {
            self.catalog()?;
        }
        Ok(self)
    }

    fn parse(&self, files: &[Arc<Source>]) -> Result<Catalog> {
        let (first, rest) = files.split_first().ok_or_else(|| err!(InvalidArgument, "there are no files"))?;
        let parse = match self.format {
            // A shard that cannot even be looked at is reported when it is listed.
            Format::V1 => {
                return v1::read(
                    &files.iter().map(|at| unpacked(at).unwrap_or(at.clone())).collect::<Vec<_>>(),
                );
            }
            Format::V2 => return v2::read(first, |_| Ok(rest.to_vec())),
            Format::Package => package::read,
            Format::Graph => graph::read,
            Format::Safetensors => safetensors::read,
        };
        unpacked(first).and_then(|source| parse(&source)).in_file(first.path())
    }

    /// The catalog of all the shards.
    pub fn catalog(&self) -> Result<&Catalog> {
        self.whole.get_or_try_init(|| self.parse(&self.files).map(Box::new))
    }

    /// The tensor, with its true dtype and shape but perhaps only the preferred shard's pieces.
    pub fn find(&self, name: &str) -> Result<Option<&Entry>> {
        if let Some(entry) = self.preferred.as_ref().and_then(|catalog| catalog.get(name)) {
            return Ok(Some(entry));
        }
        let catalog = self.catalog()?;
        match (catalog.get(name), catalog.gaps.first()) {
            (None, Some(gap)) => Err(gap
                .clone()
                .with_kind(Kind::DataLoss)
                .in_tensor(name)
                .noting("the tensor is in no part that can be read")),
            (found, _) => Ok(found),
        }
    }

    pub fn describe(&self, name: &str) -> Result<&Entry> {
        self.find(name)?.ok_or_else(|| self.not_found(name))
    }

    /// The tensor with all its pieces.
    pub fn entry(&self, name: &str) -> Result<&Entry> {
        let entry = self.describe(name)?;
        if self.preferred.is_none() || entry.require_cover().is_ok() {
            return Ok(entry);
        }
        Ok(self.catalog()?.get(name).unwrap_or(entry))
    }

    pub fn plan(&self, name: &str, selection: Option<&Selection>) -> Result<Plan<'_>> {
        let preferred = self.preferred.as_ref().and_then(|catalog| catalog.get(name));
        if let Some(Ok(plan)) = preferred.map(|entry| Plan::new(entry, selection, &self.path)) {
            return Ok(plan);
        }
        let (entry, catalog) = (self.entry(name)?, self.catalog()?);
        Plan::new(entry, selection, &self.path).map_err(|error| match (error, catalog.gaps.first()) {
            (error, Some(gap)) if error.kind == Kind::DataLoss => error.noting(gap),
            (error, _) => error,
        })
    }

    pub fn plan_all(&self) -> Result<Vec<Plan<'_>>> {
        self.catalog()?.all()?.iter().map(|entry| Plan::new(entry, None, &self.path)).collect()
    }

    pub fn verify_mode(&self, wanted: Verify) -> Verify {
        if self.options.verify { wanted } else { Verify::Never }
    }

    /// All of a tensor of numbers, as a view if possible.
    pub fn bytes(&self, entry: &Entry) -> Result<Bytes> {
        if let Some(view) = entry.view(self.options.verify)? {
            return Ok(view);
        }
        let plan = Plan::new(entry, None, &self.path)?;
        let mut bytes = zeroed((plan.elements() * entry.dtype.size()) as usize)?;
        engine::fill(&[plan], vec![&mut bytes], self.verify_mode(Verify::WhileCopying))?;
        Ok(bytes.into())
    }

    pub fn element(&self, name: &str) -> Result<Bytes> {
        let element = self.catalog()?.elements.get(name).ok_or_else(|| err!(NotFound, "no element {name:?}"));
        let read =
            |element: &catalog::Stored| element.bytes(self.options.verify).at(|| format!("element {name:?}"));
        element.and_then(read).in_file(&self.path)
    }

    #[cold]
    fn not_found(&self, name: &str) -> Error {
        let near = self.catalog().map(|catalog| catalog.near(name)).unwrap_or_default();
        let near: Vec<_> = near.iter().map(|known| format!("{known:?}")).collect();
        let hint =
            if near.is_empty() { String::new() } else { format!("; did you mean {}?", near.join(" or ")) };
        err!(NotFound, "no tensor {name:?}{hint}").in_file(&self.path).in_tensor(name)
    }
}
