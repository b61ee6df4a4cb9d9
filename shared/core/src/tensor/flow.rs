//! The kernels that add one edge's flow, `weight · (theirs − ours)`, to a chunk of the sum. Each
//! returns whether all that it was given is finite.

use multiversion::multiversion;

use super::Dtype;
use super::element::{Element, Wide, for_dtype};

/// Adds the flow of every element. With `is_blank`, the sum counts as zeros.
#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma",
    "x86_64+avx2+fma"
))]
pub fn add_dense(
    dtype: Dtype,
    ours: &[u8],
    theirs: &[u8],
    weight: f64,
    sum: &mut [u8],
    is_blank: bool,
) -> bool {
    for_dtype!(dtype, add_dense_as(ours, theirs, weight, sum, is_blank))
}

#[inline(always)]
fn add_dense_as<T: Element>(
    ours: &[u8],
    theirs: &[u8],
    weight: f64,
    sum: &mut [u8],
    is_blank: bool,
) -> bool {
    let weight = T::Wide::nearest(weight);
    let mut finite = true;
    let pairs = ours.chunks_exact(T::SIZE).zip(theirs.chunks_exact(T::SIZE));
    for (sum, (ours, theirs)) in sum.chunks_exact_mut(T::Wide::SIZE).zip(pairs) {
        // The difference of two finite values may overflow, and that of their weighted values
        // cannot.
        let flow = weight * T::get(theirs) - weight * T::get(ours);
        finite &= flow.is_finite();
        let total = if is_blank {
            flow
        } else {
            T::Wide::get(sum) + flow
        };
        total.put(sum);
    }
    finite
}

/// Adds the flow from a neighbour that has sent only some values, each with its index.
pub fn add_sparse<'a>(
    dtype: Dtype,
    ours: &[u8],
    theirs: impl Iterator<Item = (usize, &'a [u8])>,
    weight: f64,
    sum: &mut [u8],
) -> bool {
    for_dtype!(dtype, add_sparse_as(ours, theirs, weight, sum))
}

fn add_sparse_as<'a, T: Element>(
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

/// Adds `weight · change` at some indices. The changes are of the sum's type.
pub fn add_changes<'a>(
    dtype: Dtype,
    changes: impl Iterator<Item = (usize, &'a [u8])>,
    weight: f64,
    sum: &mut [u8],
) -> bool {
    for_dtype!(dtype, add_changes_as(changes, weight, sum))
}

fn add_changes_as<'a, T: Element>(
    mut changes: impl Iterator<Item = (usize, &'a [u8])>,
    weight: f64,
    sum: &mut [u8],
) -> bool {
    let weight = T::Wide::nearest(weight);
    changes.all(|(index, change)| add_at(sum, index, weight * T::Wide::get(change)))
}

#[inline(always)]
fn add_at<W: Wide>(sum: &mut [u8], index: usize, flow: W) -> bool {
    let slot = sum.chunks_exact_mut(W::SIZE).nth(index);
    slot.is_some_and(|slot| {
        (W::get(slot) + flow).put(slot);
        flow.is_finite()
    })
}
