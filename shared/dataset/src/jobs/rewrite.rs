//! Convert and shuffle: all records of some sources, into one new file.

use std::path::Path;

use zwerm_proto::data::{CsvOptions, Existing, Report, Rewrite, Serializer, TextFormat};
use zwerm_proto::units::show_size;

use super::{check_joining, duplicates, is_same, records, serializer};
use crate::budget::{Budget, too_little_memory};
use crate::disk::{Needs, Stage, check_target, publish};
use crate::format::{
    DEFAULT_BLOCK_SIZE, Entry, Framing, Index, MAX_BLOCK_SIZE, OVERHEAD, Packer, check_name,
};
use crate::input::{Encoding, Reading};
use crate::shuffle::{Scratch, Shuffle};
use crate::sources::{self, Kind, Source};
use crate::{Cannot, Control, Result, failed, wrong};

/// What the sources and the settings come to.
struct Plan<'a> {
    job: &'a Rewrite,
    sources: Vec<Source>,
    framing: Framing,
    encoding: Encoding,
    /// Of the new file's records.
    kind: Option<Serializer>,
    budget: Budget,
    control: &'a Control,
}

pub fn run(job: &Rewrite, converts: bool, is_dry: bool, control: &Control) -> Result<Report> {
    let (mut report, target) = (Report::default(), job.target.display());
    control.gauge.begin("looking", &target, None);
    let plan = Plan::new(job, converts, &mut report, control)?;
    plan.check_target()?;
    if !is_dry {
        Stage::sweep(&job.target);
        Stage::sweep(job.target.parent().unwrap_or(&job.target));
    }
    let sizes = || plan.sources.iter().map(|source| source.sizes);
    let bytes = plan.reading().estimate(&plan.sources);
    let mut needs = Needs::default();
    needs.add(&job.target, bytes)?;
    if job.seed.is_some() && bytes > job.memory / 4 {
        needs.add(job.scratch.as_ref().unwrap_or(&job.target), bytes)?;
    }
    (report.space, report.seed) = (needs.check()?, job.seed);
    if is_dry {
        if sizes().any(|size| size.is_none()) {
            report.note("the size of a stream is unknown, and is not counted".to_owned());
        }
        let (size, memory) = (show_size(bytes), show_size(job.memory));
        report.text = format!("would write about {size} to {target}, in {memory} of memory");
        return Ok(Report { bytes, ..report });
    }
    let total = sizes().map(|size| Some(size?.0)).sum();
    let stage = Stage::new(&job.target)?;
    control.gauge.begin("reading", &target, total);
    let entry = plan.write(&stage, &mut report)?;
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
        control.check()?;
        stage.publish_file(&job.target, job.existing == Existing::Replace)?;
    } else {
        let mut twin = plan.find_twin(&entry)?;
        let check = |index: &Index| {
            check_joining(plan.kind, index, control)?;
            // Another job may have added the same records while this one looked.
            if !index.unmasked().any(|old| Some(&old.name) == twin.as_ref()) {
                twin = find_twin(index, &entry, control)?;
            }
            Ok(twin.clone())
        };
        let place = (job.target.as_path(), job.existing, job.name.as_deref());
        report.file = Some(publish(&stage, entry.clone(), place, check, control)?);
        if let Some(twin) = twin {
            let count = records(report.records);
            report.text = format!("added nothing: {twin} in {target} has these {count} already");
            (report.records, report.bytes, report.seed) = (0, 0, None);
            return Ok(report);
        }
    }
    let (count, size) = (records(report.records), show_size(report.bytes));
    report.text = format!("wrote {count} ({size}) to {target}");
    (report.text).extend(job.seed.map(|seed| format!(", shuffled with seed {seed}")));
    if report.skipped > 0 {
        report.text += &format!(", and skipped {}", report.skipped);
    }
    Ok(report)
}

fn is_json(source: &Source) -> bool {
    matches!(
        source.kind,
        Kind::Text(TextFormat::Json | TextFormat::Jsonl)
    )
}

/// Refuses an option that would have no effect.
fn check_options(job: &Rewrite, sources: &[Source]) -> Result<()> {
    let is_table = |s: &Source| matches!(s.kind, Kind::Text(TextFormat::Csv | TextFormat::Tsv));
    if let Some(other) = sources.iter().find(|s| job.field.is_some() && !is_json(s)) {
        let name = other.name().display();
        return Err(wrong(format!("--field is for JSON, and {name} is none")));
    } else if job.csv != CsvOptions::default() && !sources.iter().any(is_table) {
        let text = "--delimiter, --skip-rows and --column-names are for CSV and TSV";
        return Err(wrong(text).hint("--format csv reads a file of any name as CSV"));
    }
    Ok(())
}

/// What the most demanding source's decoder takes, if `--memory` has room for that.
fn decoder_memory(job: &Rewrite, sources: &[Source]) -> Result<u64> {
    let Some(most) = sources.iter().max_by_key(|source| source.memory) else {
        return Ok(0);
    };
    let what = match most.kind {
        _ if most.memory <= Budget::for_decoder(job.memory) => return Ok(most.memory),
        Kind::Parquet => "its pages",
        Kind::Arrow => "its largest batch",
        _ => "its zstd window",
    };
    Err(too_little_memory(&most.path, what, most.memory))
}

/// The unmasked file that has the same records as `new`.
fn find_twin(index: &Index, new: &Entry, control: &Control) -> Result<Option<String>> {
    let digest = || {
        Ok(new
            .checksums
            .as_ref()
            .map_or(0, |checksums| checksums.digest))
    };
    let twin = duplicates::find(index, index.unmasked(), new, digest, control)?;
    Ok(twin.map(|twin| twin.name.clone()))
}

impl<'a> Plan<'a> {
    fn new(
        job: &'a Rewrite,
        converts: bool,
        report: &mut Report,
        control: &'a Control,
    ) -> Result<Self> {
        Budget::check(job.memory)?;
        job.name.as_deref().map(check_name).transpose()?;
        if job
            .block_size
            .is_some_and(|size| !(OVERHEAD..=MAX_BLOCK_SIZE).contains(&size))
        {
            return Err(wrong(format!(
                "--block-size must be from {OVERHEAD} bytes to 1GiB"
            )));
        } else if let Some(folder) = job.scratch.as_ref().filter(|folder| !folder.is_dir()) {
            return Err("it is no folder").cannot("write scratch files in", folder);
        }
        let sources = sources::find(job, report, control)?;
        check_options(job, &sources)?;
        let budget = Budget::new(job.memory, decoder_memory(job, &sources)?, job.threads);
        let mut paths = job.sources.iter().chain(sources.iter().map(|s| &s.path));
        if paths.any(|source| is_same(source, &job.target)) {
            let text = format!("{} is both a source and the target", job.target.display());
            return Err(wrong(text).hint("a source is never changed: give another target"));
        }
        let mut plan = Self {
            job,
            sources,
            framing: Framing::Blocks(job.block_size.unwrap_or(DEFAULT_BLOCK_SIZE)),
            encoding: Encoding::Verbatim,
            kind: Some(job.serializer).filter(|_| converts),
            budget,
            control,
        };
        let are_blocks = |source: &Source| matches!(source.kind, Kind::Blocks(..));
        match plan.sources.iter().find(|source| are_blocks(source)) {
            Some(source) if converts => {
                let text = format!("{} is of a dataset already", source.path.display());
                return Err(wrong(text).hint("`zwerm data cat` prints one as JSON Lines"));
            }
            None if converts && job.serializer == Serializer::Json => {
                plan.encoding = Encoding::Json
            }
            None if converts => plan.encoding = Encoding::Pickle,
            None => plan.take_lines()?,
            Some(_) if plan.sources.iter().all(are_blocks) => plan.take_blocks()?,
            Some(_) => return Err(wrong("datasets and JSON Lines cannot be shuffled together")),
        }
        Ok(plan)
    }

    fn take_blocks(&mut self) -> Result<()> {
        let (mut largest, mut last) = (OVERHEAD, None::<&Path>);
        for source in &self.sources {
            let Kind::Blocks(index, entry) = &source.kind else {
                continue;
            };
            if last.replace(&index.folder) != Some(&index.folder) {
                check_joining(self.kind, index, self.control)?;
                self.kind = self.kind.or_else(|| serializer(index, self.control));
            }
            largest = largest.max(entry.block_size);
        }
        self.framing = Framing::Blocks(self.job.block_size.unwrap_or(largest));
        Ok(())
    }

    fn take_lines(&mut self) -> Result<()> {
        let (job, end) = (self.job, self.job.target.extension().unwrap_or_default());
        self.framing = Framing::Lines;
        let text = match () {
            () if !self.sources.iter().all(is_json) => {
                "Parquet, Arrow, CSV and plain text cannot be shuffled as they are"
            }
            () if self
                .sources
                .iter()
                .any(|s| s.partitions != self.sources[0].partitions) =>
            {
                "lines stay as they are, and would lose the columns in their folders' names"
            }
            () if job.block_size.is_some()
                || job.name.is_some()
                || job.existing == Existing::Append =>
            {
                "--block-size, --name and --append are for datasets, and this writes JSON Lines"
            }
            () if ["gz", "zst", "zstd", "parquet"]
                .iter()
                .any(|other| end == *other) =>
            {
                "this writes plain JSON Lines, and the target's name says otherwise"
            }
            () => {
                self.sources.iter_mut().for_each(|s| s.partitions.clear());
                return Ok(());
            }
        };
        Err(wrong(text).hint("`zwerm data convert` makes a shuffled dataset"))
    }

    fn check_target(&self) -> Result<()> {
        let Rewrite {
            target,
            existing,
            name,
            ..
        } = self.job;
        let (shown, is_lines) = (target.display().to_string(), self.framing == Framing::Lines);
        if shown == "-" {
            return Err(
                wrong("the target cannot be standard output").hint("name a file or a folder")
            );
        } else if is_lines && shown.ends_with('/') {
            return Err(wrong(format!(
                "this writes one file of JSON Lines, and {shown} names a folder"
            ))
            .hint("`zwerm data convert` makes a dataset"));
        } else if !is_lines && shown.ends_with(".jsonl") && !target.exists() {
            return Err(wrong(format!(
                "this writes a dataset, and the name {shown} says otherwise"
            ))
            .hint("`zwerm data cat` prints a dataset as JSON Lines"));
        }
        if !is_lines {
            let index = check_target(target, *existing, name.as_deref(), self.control)?;
            let kind = self.kind.filter(|_| *existing == Existing::Append);
            return check_joining(kind, &index, self.control);
        }
        match target.symlink_metadata() {
            Ok(about) if !about.is_file() => Err("it is no regular file").cannot("write", target),
            Ok(_) if *existing != Existing::Replace => {
                Err(failed(format!("{} exists already", target.display()))
                    .hint("choose another target, or add --replace"))
            }
            _ => Ok(()),
        }
    }

    /// Asked before the index is locked, because a match is read in full.
    fn find_twin(&self, new: &Entry) -> Result<Option<String>> {
        let (target, control) = (&self.job.target, self.control);
        if self.job.existing != Existing::Append || !Index::exists(target) {
            return Ok(None);
        }
        control.gauge.begin("comparing", target.display(), None);
        find_twin(&Index::read(target, control)?, new, control)
    }

    fn reading(&self) -> Reading<'a> {
        let (job, budget, control) = (self.job, self.budget, self.control);
        Reading {
            encoding: self.encoding,
            job,
            budget,
            limit: match self.framing {
                Framing::Blocks(size) => budget.record.min((size - OVERHEAD) as usize),
                Framing::Lines => budget.record,
            },
            control,
        }
    }

    /// Into the stage's first file, which it syncs.
    fn write(&self, stage: &Stage, report: &mut Report) -> Result<Entry> {
        let (job, budget, control) = (self.job, self.budget, self.control);
        let reading = self.reading();
        let packer = Packer::new(stage.create(0)?, job.target.clone(), self.framing);
        let Some(seed) = job.seed else {
            reading.feed(&self.sources, &packer, report)?;
            control.gauge.begin("syncing", job.target.display(), None);
            return packer.finish();
        };
        let folder = job.scratch.clone().unwrap_or(stage.files());
        let scratch = Scratch::new(
            &folder,
            job.scratch.as_ref().unwrap_or(&job.target),
            budget.threads,
        )?;
        let shuffle = Shuffle {
            seed,
            budget,
            scratch: &scratch,
            packer: &packer,
            target: &job.target,
            control,
        };
        shuffle.run(|dealer| reading.feed(&self.sources, dealer, report))?;
        control.gauge.begin("syncing", job.target.display(), None);
        std::thread::scope(|scope| {
            // Freeing the scratch files takes a while too.
            scope.spawn(|| drop(scratch));
            packer.finish()
        })
    }
}
