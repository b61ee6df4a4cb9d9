//! Compiles CUDA C++ at run time, with the NVRTC that comes with libtorch.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::Library;

use super::call;

type Program = *mut c_void;

/// Compiles `source` to a cubin, which unlike PTX needs no newer driver than libtorch does.
/// `options` must name the GPU's architecture.
pub fn compile(source: &str, options: &[String]) -> Result<Vec<u8>> {
    // SAFETY: this part of libtorch only links NVRTC, whose functions are then found through it.
    let library = unsafe { Library::new("libcaffe2_nvrtc.so") }.context("NVRTC is missing")?;
    let source = CString::new(source)?;
    let options = options.iter().map(|option| CString::new(option.as_str()));
    let options = options.collect::<Result<Vec<_>, _>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let mut program = null_mut();
    let mut size = 0;
    // SAFETY: these are the functions' types in NVRTC's API, and each buffer has the size it gave.
    let output = unsafe {
        let status = call!(library, nvrtcCreateProgram(
            &raw mut program => *mut Program,
            source.as_ptr() => *const c_char,
            null() => *const c_char,
            0 => c_int,
            null() => *const c_void,
            null() => *const c_void
        ))?;
        ensure!(status == 0, "NVRTC does not start (error {status})");
        let status = call!(library, nvrtcCompileProgram(
            program => Program,
            options.len() as c_int => c_int,
            options.as_ptr() => *const *const c_char
        ))?;
        call!(library, nvrtcGetProgramLogSize(program => Program, &raw mut size => *mut usize))?;
        let mut log = vec![0; size];
        call!(library, nvrtcGetProgramLog(program => Program, log.as_mut_ptr() => *mut u8))?;
        ensure!(
            status == 0,
            "NVRTC fails: {}",
            String::from_utf8_lossy(&log)
        );
        call!(library, nvrtcGetCUBINSize(program => Program, &raw mut size => *mut usize))?;
        let mut cubin = vec![0; size];
        call!(library, nvrtcGetCUBIN(program => Program, cubin.as_mut_ptr() => *mut u8))?;
        call!(library, nvrtcDestroyProgram(&raw mut program => *mut Program))?;
        cubin
    };
    // Never unload the library: libtorch may use it too.
    std::mem::forget(library);
    Ok(output)
}
