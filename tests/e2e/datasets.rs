//! Reading for training in Rust. The orders are the vectors that Python is held to as well.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, from_value, json};
use zwerm_dataset::{Dataset, Options, Prefetcher, Range, random_range};

fn case(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("cases/cpm")
        .join(name)
}

fn open(name: &str, rank: u64, world_size: u64) -> Dataset {
    Dataset::open(
        &case(name),
        Options {
            rank,
            world_size,
            ..Options::default()
        },
    )
    .unwrap()
}

#[test]
fn orders_and_states_are_those_of_the_vectors() {
    // The first file's other vectors are of states of version 1, from which the second's go on.
    let ranges = include_str!("../golden/orders.jsonl").lines();
    let ranges = ranges.filter(|line| line.starts_with("{\"range\""));
    let vectors = ranges.chain(include_str!("../golden/orders-2.jsonl").lines());
    assert!(vectors.clone().count() >= 10);
    for vector in vectors.map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let (order, seed) = (&vector["order"], vector["seed"].as_u64());
        let count = order.as_array().unwrap().len();
        if let Ok([start, stop, step]) = from_value::<[i64; 3]>(vector["range"].clone()) {
            let found = random_range(Range::new(start, stop, step).unwrap(), seed.unwrap());
            assert_eq!(json!(found.take(count).collect::<Vec<_>>()), *order);
            continue;
        }
        let (rank, world_size) = from_value(vector["place"].clone()).unwrap();
        let (epoch, repeat) = (vector["epoch"].as_u64().unwrap(), true);
        let options = Options {
            rank,
            world_size,
            seed,
            epoch,
            repeat,
        };
        let folder = case(vector["dataset"].as_str().unwrap());
        let mut dataset = Dataset::open(&folder, options).unwrap().prefetch(9);
        if let Some(states) = from_value::<Option<Vec<_>>>(vector["from"].clone()).unwrap() {
            dataset.load_state(&states).unwrap();
        }
        let lengths = dataset.by_ref().take(count).map(|read| read.unwrap().len());
        assert_eq!(json!(lengths.collect::<Vec<_>>()), *order);
        assert_eq!(json!(dataset.state()), vector["state"]);
    }
}

#[test]
fn every_record_comes_once_across_world_sizes() {
    let mut all: Vec<_> = open("masked", 0, 1).map(Result::unwrap).collect();
    let (mut seen, mut states) = (Vec::new(), Vec::new());
    for (world_size, wanted) in [(2, 5), (3, 4), (1, 0), (5, usize::MAX)] {
        let read = |rank| {
            let mut dataset = open("masked", rank, world_size).prefetch(8);
            (!states.is_empty()).then(|| dataset.load_state(&states).unwrap());
            seen.extend(dataset.by_ref().take(wanted).map(Result::unwrap));
            dataset.state()
        };
        states = (0..world_size).map(read).collect();
    }
    seen.sort();
    all.sort();
    assert_eq!((seen.len(), seen), (57, all));
    assert!(open("masked", 0, 1).load_state(&states[1..]).is_err());
    assert!(open("json", 0, 5).load_state(&states).is_err());
}

#[test]
fn a_ranges_parts_are_strided() {
    let range = Range::new(10, -7, -3).unwrap();
    let part = |index| range.part(index, 2).unwrap().iter().collect::<Vec<_>>();
    assert_eq!([part(0), part(1)], [[10, 4, -2], [7, 1, -5]]);
    assert_eq!(random_range(Range::new(5, 2, 1).unwrap(), 0).count(), 0);
}

#[test]
fn a_prefetcher_ends_passes_a_panic_on_and_leaves_no_thread() {
    let mut ended = Prefetcher::new(0..3, 1);
    assert_eq!((ended.by_ref().count(), ended.next()), (3, None));

    let mut failing = Prefetcher::new((0..3).inspect(|n| assert!(*n < 1)), 4);
    assert_eq!(failing.next(), Some(0));
    assert!(std::thread::spawn(move || failing.next()).join().is_err());

    let held = Arc::new(());
    drop(Prefetcher::new(std::iter::repeat(held.clone()), 4));
    assert_eq!(Arc::strong_count(&held), 1);
}

#[test]
fn ranks_differ_by_one_record_at_most() {
    let counts = (0..4).map(|rank| open("masked", rank, 4).map(Result::unwrap).count());
    assert_eq!(counts.collect::<Vec<_>>(), [15, 14, 14, 14]);
}

#[test]
fn a_damaged_block_is_an_error() {
    let sandbox = crate::harness::Sandbox::new();
    let folder = sandbox.path("set");
    crate::harness::copy_files(&case("masked"), &folder);
    let whole = std::fs::read(folder.join("part_0")).unwrap();
    let read_with = |spoil: fn(&mut [u8])| {
        let mut bytes = whole.clone();
        spoil(&mut bytes[4096..8192]);
        std::fs::remove_file(folder.join("part_0")).unwrap();
        std::fs::write(folder.join("part_0"), bytes).unwrap();
        let dataset = Dataset::open(&folder, Options::default());
        let read = dataset.and_then(Iterator::collect::<Result<Vec<_>, _>>);
        read.map(|all| all.len()).map_err(|failure| failure.message)
    };
    assert!(
        read_with(|block| block.fill(0))
            .unwrap_err()
            .contains("part_0 is damaged")
    );
    let checksums = include_str!("../golden/masked.meta.crc");
    std::fs::write(folder.join("meta.crc"), checksums).unwrap();
    assert_eq!(read_with(|_| ()), Ok(57));
    let spoilers: [fn(&mut [u8]); 3] = [
        |block| block.fill(0),
        |block| block[20] ^= 1,
        |block| block[2] ^= 8,
    ];
    for spoil in spoilers {
        assert!(
            read_with(spoil)
                .unwrap_err()
                .contains("part_0 is damaged at offset")
        );
    }
}
