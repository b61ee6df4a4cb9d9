//! A small SIMD abstraction over AVX2 and AVX-512, so that the matmul is written once.

use std::arch::x86_64::*;

/// The dtypes of weights. They are integers because a const generic cannot be an enum.
pub const F32: u8 = 0;
pub const BF16: u8 = 1;
pub const F16: u8 = 2;
pub const I8: u8 = 3;

pub const fn element_bytes(dtype: u8) -> usize {
    [4, 2, 2, 1][dtype as usize]
}

/// A SIMD register of f32. Every method needs a CPU that has the type's instructions, and every
/// pointer must be valid for `WIDTH` values.
pub trait Vector: Copy {
    const WIDTH: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load_as_f32<const DTYPE: u8>(from: *const u8) -> Self;
    /// Returns `self + a * b`, with a single rounding.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    unsafe fn store(self, to: *mut f32);
}

impl Vector for __m512 {
    const WIDTH: usize = 16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: as the trait says.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load_as_f32<const DTYPE: u8>(from: *const u8) -> Self {
        // SAFETY: as the trait says.
        unsafe {
            match DTYPE {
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

impl Vector for __m256 {
    const WIDTH: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: as the trait says.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load_as_f32<const DTYPE: u8>(from: *const u8) -> Self {
        // SAFETY: as the trait says.
        unsafe {
            match DTYPE {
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
