//! The vector instructions that the kernels are written in, for AVX2 and for AVX-512.

use std::arch::x86_64::*;

/// The types that weights are stored in, as constants for generic code.
pub const F32: u8 = 0;
pub const BF16: u8 = 1;
pub const F16: u8 = 2;
pub const I8: u8 = 3;

pub const fn bytes(stored: u8) -> usize {
    [4, 2, 2, 1][stored as usize]
}

/// A vector of f32. Every method needs a processor that has the type's instructions, and a pointer
/// that is good for `WIDTH` values.
pub trait Lanes: Copy {
    const WIDTH: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn widen<const STORED: u8>(from: *const u8) -> Self;
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    unsafe fn store(self, to: *mut f32);
}

impl Lanes for __m512 {
    const WIDTH: usize = 16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: as the trait says.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn widen<const STORED: u8>(from: *const u8) -> Self {
        // SAFETY: as the trait says.
        unsafe {
            match STORED {
                F32 => _mm512_loadu_ps(from.cast()),
                BF16 => {
                    let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
                }
                F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                _ => _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))),
            }
        }
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        // SAFETY: as the trait says.
        unsafe { _mm512_fmadd_ps(a, b, self) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: as the trait says.
        unsafe { _mm512_storeu_ps(to, self) }
    }
}

impl Lanes for __m256 {
    const WIDTH: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: as the trait says.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn widen<const STORED: u8>(from: *const u8) -> Self {
        // SAFETY: as the trait says.
        unsafe {
            match STORED {
                F32 => _mm256_loadu_ps(from.cast()),
                BF16 => {
                    let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
                }
                F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                _ => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))),
            }
        }
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        // SAFETY: as the trait says.
        unsafe { _mm256_fmadd_ps(a, b, self) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: as the trait says.
        unsafe { _mm256_storeu_ps(to, self) }
    }
}
