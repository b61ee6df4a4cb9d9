//! The flows that the codecs give between the two ends of an edge, and the accuracy of sketches.

use proptest::prelude::*;

use super::*;
use crate::cluster::StableRng;
use crate::codec::frame;
use crate::tensor::Dtype;

struct End {
    values: Vec<u8>,
    packet: Packet,
}

impl End {
    fn new(mixer: &Mixer, dtype: Dtype, values: &[f64]) -> Self {
        let mut values = dtype.bytes_of(values.iter().copied());
        let mut public = vec![0; values.len()];
        let packet = mixer.pack(1, &mut values, &mut public);
        Self { values, packet }
    }

    fn side(&self) -> Contribution<'_> {
        Contribution {
            values: &self.values,
            round: 7,
            packet: &self.packet,
        }
    }
}

fn mixer(dtype: Dtype, elements: usize, method: &str) -> Mixer {
    let layout = Layout::vector(dtype, elements as u64).unwrap();
    Mixer::new(&layout, method.parse().unwrap())
}

/// The flow with weight 1/2, and the bytes that it took.
fn flow(mixer: &Mixer, form: Form, ours: &End, theirs: &End) -> (Vec<f64>, usize) {
    let mut sum = vec![0xff; mixer.sum_bytes()];
    let mut bytes = 0;
    let [mut sending, mut adding] = [(); 2].map(|()| Scratch::default());
    for (index, chunk) in mixer.chunks.iter().enumerate() {
        let sent = mixer
            .encode(index, form, theirs.side(), &mut sending)
            .unwrap();
        let expected_size = match mixer.is_bare(index, form) {
            true => chunk.range.len(),
            false => frame::size(*sent.first_chunk().unwrap(), chunk).unwrap(),
        };
        assert_eq!(sent.len(), expected_size);
        bytes += sent.len();
        let sum = ChunkSum {
            bytes: &mut sum[mixer.sum_ranges[index].clone()],
            is_blank: true,
        };
        mixer
            .add_flow((index, form), ours.side(), sent, 0.5, sum, &mut adding)
            .unwrap();
    }
    let wide = mixer.chunks[0].dtype.widened();
    (wide.values(&sum).collect(), bytes)
}

fn noise(seed: u64, elements: usize) -> Vec<f64> {
    let mut rng = StableRng::new(seed, 0);
    let value = |_| rng.below(1 << 20) as f64 / f64::from(1 << 19) - 1.0;
    (0..elements).map(value).collect()
}

proptest! {
    #[test]
    fn the_two_ends_of_an_edge_compute_opposite_flows(
        dtype in prop::sample::select(&Dtype::ALL[..]),
        method in prop::sample::select(&["none", "fp16", "bf16", "int8", "random:0.3", "choco:0.3", "choco:1"][..]),
        elements in prop_oneof![1..40usize, 65_000..70_000usize],
        seed: u64,
    ) {
        let mixer = mixer(dtype, elements, method);
        let [a, b] = [seed, !seed].map(|seed| End::new(&mixer, dtype, &noise(seed, elements)));
        let (there, _) = flow(&mixer, Form::Message, &a, &b);
        let (back, _) = flow(&mixer, Form::Message, &b, &a);
        prop_assert!(there.iter().zip(back).all(|(there, back)| *there == -back));
        prop_assert!(elements < 40 || there.iter().any(|flow| *flow != 0.0));
        if method.starts_with("choco") {
            prop_assert_eq!(flow(&mixer, Form::Whole, &a, &b).0, there);
        }
    }

    #[test]
    fn no_frame_can_panic_its_reader(
        method in prop::sample::select(&["none", "int8", "random", "topk", "choco"][..]),
        payload in prop::collection::vec(any::<u8>(), 0..40),
    ) {
        let mixer = mixer(Dtype::F32, 4, method);
let ours = End::new(&mixer, Dtype::F32, &[1.0; 4]);
let mut sum = [0; 16];
        let of = (0, Form::Message);
        let mut framed = Vec::new();
        frame::write(&mut framed, |out| out.extend(&payload));
        let sent = if method == "none" { &payload } else { &framed };
        let into = ChunkSum { bytes: &mut sum, is_blank: true };
        if mixer.add_flow(of, ours.side(), sent, 0.5, into, &mut Scratch::default()).is_ok() {
            prop_assert!(Dtype::F32.values(&sum).all(f64::is_finite));
        }
    }
}

#[test]
fn top_k_sends_exactly_the_largest_changes_of_all_pieces() {
    let elements = 100_000;
    let mixer = mixer(Dtype::F32, elements, "topk:0.01");
    let mut values = noise(1, elements);
    for value in &mut values[..500] {
        *value *= 50.0;
    }
    let ours = End::new(&mixer, Dtype::F32, &vec![0.0; elements]);
    let theirs = End::new(&mixer, Dtype::F32, &values);
    let (flows, bytes) = flow(&mixer, Form::Message, &ours, &theirs);
    let mut sizes: Vec<_> = Dtype::F32.values(&theirs.values).map(f64::abs).collect();
    let mut sent: Vec<_> = flows.iter().map(|flow| 2.0 * flow.abs()).collect();
    for list in [&mut sizes, &mut sent] {
        list.sort_by(|a, b| b.total_cmp(a));
    }
    assert_eq!(sent[..1_000], sizes[..1_000]);
    assert!(
        sent[1_000] == 0.0 && (5_016..5_400).contains(&bytes),
        "{bytes}"
    );
}

#[test]
fn a_sketch_estimates_a_distance_and_finds_what_is_not_finite() {
    let elements = 200_001;
    let mixer = mixer(Dtype::F32, elements, "none");
    let sketch = |values: &[f64]| mixer.sketch(&Dtype::F32.bytes_of(values.iter().copied()));
    let mut values = noise(3, elements);
    let shifted: Vec<_> = values.iter().map(|value| value + 0.01).collect();
    let (a, b) = (sketch(&values).unwrap(), sketch(&shifted).unwrap());
    let squares: f32 = a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum();
    assert!((0.007..0.013).contains(&squares.sqrt()), "{squares}");
    values.fill(f32::MAX.into());
    assert!(sketch(&values).is_ok());
    values[200_000] = f64::NEG_INFINITY;
    assert_eq!(sketch(&values), Err(800_000));
}
