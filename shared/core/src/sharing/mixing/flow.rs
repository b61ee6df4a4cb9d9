//! Adding one edge's flow, `weight · (theirs − ours)`, to a piece of the sum. Each function says
//! whether all that it was given is finite.

use multiversion::multiversion;

use super::element::{Element, Wide, for_dtype};
use crate::tensor::Dtype;

/// With `blank`, the sum is taken to hold zeros.
#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
pub fn add_all(
    dtype: Dtype,
    ours: &[u8],
    theirs: &[u8],
    weight: f64,
    sum: &mut [u8],
    blank: bool,
) -> bool {
    for_dtype!(dtype, all(ours, theirs, weight, sum, blank))
}

#[inline(always)]
fn all<T: Element>(ours: &[u8], theirs: &[u8], weight: f64, sum: &mut [u8], blank: bool) -> bool {
    let (weight, mut finite) = (T::Wide::nearest(weight), true);
    let pairs = ours.chunks_exact(T::SIZE).zip(theirs.chunks_exact(T::SIZE));
    for (sum, (ours, theirs)) in sum.chunks_exact_mut(T::Wide::SIZE).zip(pairs) {
        // The difference of two finite values may overflow, and that of their shares cannot.
        let flow = weight * T::get(theirs) - weight * T::get(ours);
        finite &= flow.is_finite();
        (if blank {
            flow
        } else {
            T::Wide::get(sum) + flow
        })
        .put(sum);
    }
    finite
}

/// For their values at some places only.
pub fn add_some<'a>(
    dtype: Dtype,
    ours: &[u8],
    theirs: impl Iterator<Item = (usize, &'a [u8])>,
    weight: f64,
    sum: &mut [u8],
) -> bool {
    for_dtype!(dtype, some(ours, theirs, weight, sum))
}

fn some<'a, T: Element>(
    ours: &[u8],
    mut theirs: impl Iterator<Item = (usize, &'a [u8])>,
    weight: f64,
    sum: &mut [u8],
) -> bool {
    let weight = T::Wide::nearest(weight);
    theirs.all(|(index, theirs)| {
        let ours = ours.chunks_exact(T::SIZE).nth(index);
        ours.is_some_and(|ours| add_at(sum, index, weight * T::get(theirs) - weight * T::get(ours)))
    })
}

/// Adds `weight · change` at some places. The changes are of the sum's type.
pub fn add_changes<'a>(
    dtype: Dtype,
    changes: impl Iterator<Item = (usize, &'a [u8])>,
    weight: f64,
    sum: &mut [u8],
) -> bool {
    for_dtype!(dtype, changed(changes, weight, sum))
}

fn changed<'a, T: Element>(
    mut changes: impl Iterator<Item = (usize, &'a [u8])>,
    weight: f64,
    sum: &mut [u8],
) -> bool {
    let weight = T::Wide::nearest(weight);
    changes.all(|(index, change)| add_at(sum, index, weight * T::Wide::get(change)))
}

#[inline(always)]
fn add_at<W: Wide>(sum: &mut [u8], index: usize, flow: W) -> bool {
    let place = sum.chunks_exact_mut(W::SIZE).nth(index);
    place.is_some_and(|place| {
        (W::get(place) + flow).put(place);
        flow.is_finite()
    })
}
