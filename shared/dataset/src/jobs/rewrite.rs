//! The `convert` and `shuffle` jobs, which write all records of some sources into one new file.

use std::path::Path;

use zwerm_proto::data::{CsvOptions, Existing, Report, Rewrite, Serializer, TextFormat};
use zwerm_proto::units::show_size;

use super::{check_same_serializer, duplicates, is_same_path, records, serializer};
use crate::budget::{Budget, too_little_memory};
use crate::disk::{SpaceCheck, StagingDir, check_target, publish};
use crate::error::{Cannot, Result, failed, usage_error};
use crate::format::{
    BLOCK_OVERHEAD, DEFAULT_BLOCK_SIZE, FileEntry, Framing, Index, MAX_BLOCK_SIZE, RecordWriter,
    check_name,
};
use crate::input::{Encoding, ReadContext};
use crate::shuffle::{Scratch, Shuffle};
use crate::source::{Source, SourceKind};
use crate::{Control, discovery};

/// A validated job: its source files, its output format and its memory budget.
struct Plan<'a> {
    job: &'a Rewrite,
    sources: Vec<Source>,
    framing: Framing,
    encoding: Encoding,
    /// The serializer of the new file's records.
    serializer: Option<Serializer>,
    budget: Budget,
    control: &'a Control,
}

/// Plans the job, checks the target and the free space, writes a staged file, and publishes it.
pub fn run(job: &Rewrite, is_convert: bool, dry_run: bool, control: &Control) -> Result<Report> {
    let mut report = Report::default();
    let target = job.target.display();
    control.gauge.begin("looking", &target, None);
    let plan = Plan::new(job, is_convert, &mut report, control)?;
    plan.check_target()?;
    if !dry_run {
        StagingDir::sweep(&job.target);
        StagingDir::sweep(job.target.parent().unwrap_or(&job.target));
    }
    let sizes = || plan.sources.iter().map(|source| source.sizes);
    let bytes = plan.read_context().estimate_output_bytes(&plan.sources);
    let mut space_check = SpaceCheck::default();
    space_check.add(&job.target, bytes)?;
    if job.seed.is_some() && bytes > job.memory / 4 {
        space_check.add(job.scratch.as_ref().unwrap_or(&job.target), bytes)?;
    }
    report.space = space_check.check()?;
    report.seed = job.seed;
    if dry_run {
        if sizes().any(|size| size.is_none()) {
            report.note("the size of a stream is unknown, and is not counted".to_owned());
        }
        let size = show_size(bytes);
        let memory = show_size(job.memory);
        report.text = format!("would write about {size} to {target}, in {memory} of memory");
        return Ok(Report { bytes, ..report });
    }
    let total = sizes().map(|size| Some(size?.on_disk)).sum();
    let staging = StagingDir::new(&job.target)?;
    control.gauge.begin("reading", &target, total);
    let entry = plan.write(&staging, &mut report)?;
    if entry.nlines == 0 {
        let skipped = report
            .bad
            .first()
            .map(|first| format!(" but bad ones, such as {first}"));
        return Err(failed(format!(
            "there are no records{}",
            skipped.unwrap_or_default()
        )));
    }
    report.bytes = entry.payload_bytes();
    if plan.framing == Framing::Lines {
        control.check_cancelled()?;
        staging.publish_file(&job.target, job.existing == Existing::Replace)?;
    } else {
        let mut duplicate = plan.find_duplicate(&entry)?;
        let check = |index: &Index| {
            check_same_serializer(plan.serializer, index, control)?;
            // Another job may have added the same records since the comparison above.
            if !index
                .unmasked()
                .any(|old| Some(&old.name) == duplicate.as_ref())
            {
                duplicate = find_duplicate(index, &entry, control)?;
            }
            Ok(duplicate.clone())
        };

        report.file = Some(publish(
            &staging,
            entry.clone(),
            &job.target,
            job.existing,
            job.name.as_deref(),
            check,
            control,
        )?);
        if let Some(duplicate) = duplicate {
            let count = records(report.records);
            report.text =
                format!("added nothing: {duplicate} in {target} has these {count} already");
            report.records = 0;
            report.bytes = 0;
            report.seed = None;
            return Ok(report);
        }
    }
    let count = records(report.records);
    let size = show_size(report.bytes);
    report.text = format!("wrote {count} ({size}) to {target}");
    if let Some(seed) = job.seed {
        report.text += &format!(", shuffled with seed {seed}");
    }
    if report.skipped > 0 {
        report.text += &format!(", and skipped {}", report.skipped);
    }
    Ok(report)
}

fn is_json(source: &Source) -> bool {
    matches!(
        source.kind,
        SourceKind::Text(TextFormat::Json | TextFormat::Jsonl)
    )
}

/// Refuses an option that would have no effect.
fn check_options(job: &Rewrite, sources: &[Source]) -> Result<()> {
    let is_table =
        |s: &Source| matches!(s.kind, SourceKind::Text(TextFormat::Csv | TextFormat::Tsv));
    if let Some(other) = sources.iter().find(|s| job.field.is_some() && !is_json(s)) {
        let name = other.name().display();
        return Err(usage_error(format!(
            "--field is for JSON, and {name} is none"
        )));
    } else if job.csv != CsvOptions::default() && !sources.iter().any(is_table) {
        let text = "--delimiter, --skip-rows and --column-names are for CSV and TSV";
        return Err(usage_error(text).hint("--format csv reads a file of any name as CSV"));
    }
    Ok(())
}

/// Returns the memory that the most demanding source's decoder needs. Fails if `--memory` is too
/// small for it.
fn decoder_memory(job: &Rewrite, sources: &[Source]) -> Result<u64> {
    let Some(most_demanding) = sources.iter().max_by_key(|source| source.decoder_memory) else {
        return Ok(0);
    };
    let needed = most_demanding.decoder_memory;
    if needed <= Budget::for_decoder(job.memory) {
        return Ok(needed);
    }
    let what = match most_demanding.kind {
        SourceKind::Parquet => "its pages",
        SourceKind::Arrow => "its largest batch",
        _ => "its zstd window",
    };
    Err(too_little_memory(&most_demanding.path, what, needed))
}

/// Returns the name of an unmasked file that has the same records as `new`.
fn find_duplicate(index: &Index, new: &FileEntry, control: &Control) -> Result<Option<String>> {
    let digest = || {
        Ok(new
            .checksums
            .as_ref()
            .map_or(0, |checksums| checksums.digest))
    };
    let duplicate = duplicates::find(index, index.unmasked(), new, digest, control)?;
    Ok(duplicate.map(|duplicate| duplicate.name.clone()))
}

impl<'a> Plan<'a> {
    fn new(
        job: &'a Rewrite,
        is_convert: bool,
        report: &mut Report,
        control: &'a Control,
    ) -> Result<Self> {
        Budget::check(job.memory)?;
        if let Some(name) = &job.name {
            check_name(name)?;
        }
        if job
            .block_size
            .is_some_and(|size| !(BLOCK_OVERHEAD..=MAX_BLOCK_SIZE).contains(&size))
        {
            return Err(usage_error(format!(
                "--block-size must be from {BLOCK_OVERHEAD} bytes to 1GiB"
            )));
        } else if let Some(folder) = job.scratch.as_ref().filter(|folder| !folder.is_dir()) {
            return Err("it is no folder").cannot("write scratch files in", folder);
        }
        let sources = discovery::find(job, report, control)?;
        check_options(job, &sources)?;
        let budget = Budget::new(job.memory, decoder_memory(job, &sources)?, job.threads);
        let mut paths = job.sources.iter().chain(sources.iter().map(|s| &s.path));
        if paths.any(|source| is_same_path(source, &job.target)) {
            let text = format!("{} is both a source and the target", job.target.display());
            return Err(usage_error(text).hint("a source is never changed: give another target"));
        }
        let mut plan = Self {
            job,
            sources,
            framing: Framing::Blocks(job.block_size.unwrap_or(DEFAULT_BLOCK_SIZE)),
            encoding: Encoding::Verbatim,
            serializer: Some(job.serializer).filter(|_| is_convert),
            budget,
            control,
        };
        let is_dataset = |source: &Source| matches!(source.kind, SourceKind::Dataset(..));
        match plan.sources.iter().find(|source| is_dataset(source)) {
            Some(source) if is_convert => {
                let text = format!("{} is of a dataset already", source.path.display());
                return Err(usage_error(text).hint("`zwerm data cat` prints one as JSON Lines"));
            }
            None if is_convert && job.serializer == Serializer::Json => {
                plan.encoding = Encoding::Json
            }
            None if is_convert => plan.encoding = Encoding::Pickle,
            None => plan.plan_lines_shuffle()?,
            Some(_) if plan.sources.iter().all(is_dataset) => plan.plan_dataset_shuffle()?,
            Some(_) => {
                return Err(usage_error(
                    "datasets and JSON Lines cannot be shuffled together",
                ));
            }
        }
        Ok(plan)
    }

    /// Takes the serializer and the block size from the source datasets.
    fn plan_dataset_shuffle(&mut self) -> Result<()> {
        let mut largest = BLOCK_OVERHEAD;
        let mut last = None::<&Path>;
        for source in &self.sources {
            let SourceKind::Dataset(index, entry) = &source.kind else {
                continue;
            };
            if last.replace(&index.folder) != Some(&index.folder) {
                check_same_serializer(self.serializer, index, self.control)?;
                self.serializer = self.serializer.or_else(|| serializer(index, self.control));
            }
            largest = largest.max(entry.block_size);
        }
        self.framing = Framing::Blocks(self.job.block_size.unwrap_or(largest));
        Ok(())
    }

    /// Sets up a shuffle from JSON Lines to JSON Lines, and refuses the sources and options that do
    /// not fit one.
    fn plan_lines_shuffle(&mut self) -> Result<()> {
        let job = self.job;
        let extension = self.job.target.extension().unwrap_or_default();
        self.framing = Framing::Lines;
        let first = self.sources.first();
        let has_other_partitions =
            |source: &Source| first.is_some_and(|first| source.partitions != first.partitions);
        let has_dataset_options =
            job.block_size.is_some() || job.name.is_some() || job.existing == Existing::Append;
        let text = if !self.sources.iter().all(is_json) {
            "Parquet, Arrow, CSV and plain text cannot be shuffled as they are"
        } else if self.sources.iter().any(has_other_partitions) {
            "lines stay as they are, and would lose the columns in their folders' names"
        } else if has_dataset_options {
            "--block-size, --name and --append are for datasets, and this writes JSON Lines"
        } else if ["gz", "zst", "zstd", "parquet"]
            .iter()
            .any(|other| extension == *other)
        {
            "this writes plain JSON Lines, and the target's name says otherwise"
        } else {
            for source in &mut self.sources {
                source.partitions.clear();
            }
            return Ok(());
        };
        Err(usage_error(text).hint("`zwerm data convert` makes a shuffled dataset"))
    }

    /// Refuses a target that is in the way, or whose name suggests another format.
    fn check_target(&self) -> Result<()> {
        let Rewrite {
            target,
            existing,
            name,
            ..
        } = self.job;
        let shown = target.display().to_string();
        let is_lines = self.framing == Framing::Lines;
        if shown == "-" {
            return Err(
                usage_error("the target cannot be standard output").hint("name a file or a folder")
            );
        } else if is_lines && shown.ends_with('/') {
            return Err(usage_error(format!(
                "this writes one file of JSON Lines, and {shown} names a folder"
            ))
            .hint("`zwerm data convert` makes a dataset"));
        } else if !is_lines && shown.ends_with(".jsonl") && !target.exists() {
            return Err(usage_error(format!(
                "this writes a dataset, and the name {shown} says otherwise"
            ))
            .hint("`zwerm data cat` prints a dataset as JSON Lines"));
        }
        if !is_lines {
            let index = check_target(target, *existing, name.as_deref(), self.control)?;
            let kind = self.serializer.filter(|_| *existing == Existing::Append);
            return check_same_serializer(kind, &index, self.control);
        }
        match target.symlink_metadata() {
            Ok(metadata) if !metadata.is_file() => {
                Err("it is no regular file").cannot("write", target)
            }
            Ok(_) if *existing != Existing::Replace => {
                Err(failed(format!("{} exists already", target.display()))
                    .hint("choose another target, or add --replace"))
            }
            _ => Ok(()),
        }
    }

    /// For `--append`, looks for a file with the same records. This runs before the index is
    /// locked, since a match is read in full.
    fn find_duplicate(&self, new: &FileEntry) -> Result<Option<String>> {
        let target = &self.job.target;
        let control = self.control;
        if self.job.existing != Existing::Append || !Index::exists(target) {
            return Ok(None);
        }
        control.gauge.begin("comparing", target.display(), None);
        find_duplicate(&Index::read(target, control)?, new, control)
    }

    fn read_context(&self) -> ReadContext<'a> {
        let job = self.job;
        let budget = self.budget;
        let control = self.control;
        ReadContext {
            encoding: self.encoding,
            job,
            budget,
            max_payload_bytes: match self.framing {
                Framing::Blocks(size) => budget
                    .max_record_bytes
                    .min((size - BLOCK_OVERHEAD) as usize),
                Framing::Lines => budget.max_record_bytes,
            },
            control,
        }
    }

    /// Writes all records into the first staged file, shuffled if the job has a seed, and syncs it.
    fn write(&self, staging: &StagingDir, report: &mut Report) -> Result<FileEntry> {
        let job = self.job;
        let budget = self.budget;
        let control = self.control;
        let context = self.read_context();
        let writer = RecordWriter::new(staging.create(0)?, job.target.clone(), self.framing);
        let Some(seed) = job.seed else {
            context.feed(&self.sources, &writer, report)?;
            control.gauge.begin("syncing", job.target.display(), None);
            return writer.finish();
        };
        let folder = job.scratch.clone().unwrap_or(staging.files());
        let scratch = Scratch::new(
            &folder,
            job.scratch.as_ref().unwrap_or(&job.target),
            budget.threads,
        )?;
        let shuffle = Shuffle {
            seed,
            budget,
            scratch: &scratch,
            writer: &writer,
            target: &job.target,
            control,
        };
        shuffle.run(|partitioner| context.feed(&self.sources, partitioner, report))?;
        control.gauge.begin("syncing", job.target.display(), None);
        std::thread::scope(|scope| {
            // Deleting the scratch files is slow too, so do it during the sync.
            scope.spawn(|| drop(scratch));
            writer.finish()
        })
    }
}
