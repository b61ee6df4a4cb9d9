//! Compiles the shim, and lets the program find libtorch where it was when it was built.

use std::path::Path;

const SHIM: &str = "src/cuda/shim.cpp";

fn main() {
    println!("cargo::rerun-if-changed={SHIM}");
    // With `lint-only` there is no libtorch.
    let Ok(folder) = std::env::var("DEP_TCH_LIBTORCH_LIB") else {
        return;
    };
    println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .warnings(false)
        .include(Path::new(&folder).with_file_name("include"))
        .file(SHIM)
        .compile("shim");
}
