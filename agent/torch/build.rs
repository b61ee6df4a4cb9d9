//! Compiles the shim, and lets the program find libtorch where it was when it was built.

use std::path::{Path, PathBuf};

const SHIM: &str = "src/cuda/shim.cpp";
const BACKPORTS: &str = "backports.cpp";

fn main() {
    println!("cargo::rerun-if-changed={SHIM}");
    println!("cargo::rerun-if-changed={BACKPORTS}");
    println!("cargo::rerun-if-env-changed=ZWERM_PORTABLE");
    // With `lint-only` there is no libtorch.
    let Ok(folder) = std::env::var("DEP_TCH_LIBTORCH_LIB") else {
        return;
    };
    println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    cxx()
        .include(Path::new(&folder).with_file_name("include"))
        .file(SHIM)
        .compile("shim");
    if std::env::var_os("ZWERM_PORTABLE").is_some() {
        link_portably();
    }
}

fn cxx() -> cc::Build {
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").warnings(false);
    build
}

/// For `make dist`, which links with Zig against an old glibc. Zig would bring LLVM's C++ library
/// and unwinder, but libtorch's types and exceptions need GCC's.
fn link_portably() {
    let mut inputs = cxx().file(BACKPORTS).compile_intermediates();
    inputs.extend(["libstdc++.so.6", "libgcc_s.so.1"].map(gcc_library));
    for input in inputs {
        println!("cargo::rustc-link-arg={}", input.display());
    }
    // These two need the build machine's glibc, but the program loads its own host's copies.
    println!("cargo::rustc-link-arg=-Wl,--allow-shlib-undefined");

    // torch-sys asks for libgomp. Its folder may hold the build machine's glibc too.
    let out = std::env::var("OUT_DIR").expect("Cargo sets OUT_DIR");
    std::fs::copy(gcc_library("libgomp.so"), format!("{out}/libgomp.so"))
        .expect("cannot copy GCC's libgomp");
    println!("cargo::rustc-link-search=native={out}");
}

fn gcc_library(name: &str) -> PathBuf {
    let mut compiler = cxx().get_compiler().to_command();
    let output = compiler.arg(format!("-print-file-name={name}")).output();
    let output = output.expect("cannot run the C++ compiler");
    let path = PathBuf::from(String::from_utf8_lossy(&output.stdout).trim());
    assert!(path.is_file(), "{name} is missing: install GCC's g++");
    path
}
