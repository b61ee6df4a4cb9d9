//! Which devices libtorch can use, and why it cannot use a GPU that is there.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::fs;

use libloading::Library;
use tch::{Cuda, Device, Kind, Tensor};
use zwerm_core::training::Devices;
use zwerm_proto::{Failure, FailureKind};

/// The CUDA of the pinned libtorch, as the driver numbers versions.
const CUDA_NEEDED: c_int = 13_000;
const NO_DEVICE: c_int = 100;

pub fn survey() -> Devices {
    let gpus = gpus().and_then(|count| (0..count).try_for_each(touch).map(|()| count));
    let mut usable: Vec<_> = (0..*gpus.as_ref().unwrap_or(&0))
        .map(|index| format!("cuda:{index}"))
        .collect();
    if usable.is_empty() {
        usable.push("cpu".to_owned());
    }
    Devices {
        usable,
        trouble: gpus.err(),
    }
}

pub fn open(name: &str) -> Result<Device, Failure> {
    let wrong = |cause: &str| FailureKind::Usage.because(format!("cannot use {name}: {cause}"));
    let index = name.strip_prefix("cuda:").and_then(|n| n.parse().ok());
    match index {
        None if name == "cpu" => Ok(Device::Cpu),
        None => Err(wrong("a device is cpu or cuda:N")),
        Some(index) if index < gpus().map_err(|cause| wrong(&cause))? => touch(index)
            .map(|()| Device::Cuda(index))
            .map_err(|cause| wrong(&cause)),
        Some(_) => Err(wrong("this machine has no such GPU")),
    }
}

/// Of a GPU, as its driver says.
pub fn free_memory(device: Device) -> anyhow::Result<Option<u64>> {
    type Inquire = unsafe extern "C" fn(*mut usize, *mut usize) -> c_int;
    if device == Device::Cpu {
        return Ok(None);
    }
    // This makes the device's context the thread's current one.
    Tensor::f_ones([1], (Kind::Float, device))?.f_double_value(&[0])?;
    let (mut free, mut total) = (0, 0);
    // SAFETY: `gpus` has loaded this library already, and that is the function's type in its API.
    let status = unsafe {
        let driver = Library::new("libcuda.so.1")?;
        driver.get::<Inquire>("cuMemGetInfo_v2")?(&raw mut free, &raw mut total)
    };
    anyhow::ensure!(
        status == 0,
        "its free memory cannot be read (CUDA error {status})"
    );
    Ok(Some(free as u64))
}

/// The first GPU with that much memory free, or else the CPU.
pub fn with_room(bytes: u64) -> Device {
    let has_room = |gpu: &Device| free_memory(*gpu).is_ok_and(|free| free >= Some(bytes));
    let mut all = (0..gpus().unwrap_or(0)).map(Device::Cuda);
    all.find(has_room).unwrap_or(Device::Cpu)
}

/// How many libtorch can use. An error means that one is there, and does not work.
fn gpus() -> Result<usize, String> {
    // SAFETY: NVIDIA's driver library is made to be loaded this way.
    let Ok(driver) = (unsafe { Library::new("libcuda.so.1") }) else {
        return match has_nvidia_card() {
            true => Err("NVIDIA's driver is not installed (there is no libcuda.so.1)".to_owned()),
            false => Ok(0),
        };
    };
    let has_device = start_driver(&driver);
    std::mem::forget(driver);
    if !has_device? {
        return Ok(0);
    }
    // The linker drops this library, since nothing names it: it registers itself when loaded.
    // SAFETY: it is the CUDA half of the libtorch that this program is linked to.
    let back_end = unsafe { Library::new("libtorch_cuda.so") }.map_err(|error| {
        let cause = Failure::from_chain(&error);
        format!("this libtorch lacks its CUDA parts ({cause}): run `zwermd fetch-libtorch` on this machine")
    })?;
    std::mem::forget(back_end);
    let count = usize::try_from(Cuda::device_count()).unwrap_or(0);
    (count > 0)
        .then_some(count)
        .ok_or_else(|| "libtorch finds no GPU, though the driver does".to_owned())
}

/// Tries a GPU. That takes some of its memory for good, so a worker tries only its own.
fn touch(index: usize) -> Result<(), String> {
    let one = Tensor::f_ones([1], (Kind::Float, Device::Cuda(index)));
    let read = one.and_then(|one| one.f_double_value(&[0]));
    read.map(drop).map_err(|error| {
        let error = error.to_string();
        format!(
            "cuda:{index} fails: {}",
            error.lines().next().unwrap_or_default()
        )
    })
}

/// Says whether it has any device for this process.
fn start_driver(driver: &Library) -> Result<bool, String> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Version = unsafe extern "C" fn(*mut c_int) -> c_int;
    type Explain = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let broken = |error| format!("libcuda.so.1 is not a driver: {error}");
    let (mut version, mut text) = (0, std::ptr::null());
    // SAFETY: these are the functions' types in the driver's API, and the text that it gives is
    // static and ends in a zero.
    let (status, cause) = unsafe {
        let status = driver.get::<Init>("cuInit").map_err(broken)?(0);
        driver
            .get::<Version>("cuDriverGetVersion")
            .map_err(broken)?(&raw mut version);
        driver.get::<Explain>("cuGetErrorString").map_err(broken)?(status, &raw mut text);
        (
            status,
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy()),
        )
    };
    let dotted = |version: c_int| format!("{}.{}", version / 1_000, version % 1_000 / 10);
    let hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    match status {
        NO_DEVICE if hidden || !has_nvidia_card() => Ok(false),
        0 if version >= CUDA_NEEDED => Ok(true),
        0 => Err(format!(
            "its driver is too old: it supports CUDA {}, and libtorch needs {}",
            dotted(version),
            dotted(CUDA_NEEDED)
        )),
        _ => Err(format!(
            "its driver does not start: {} (CUDA error {status})",
            cause.unwrap_or_default()
        )),
    }
}

/// A display or 3D controller of NVIDIA's, on the PCI bus.
fn has_nvidia_card() -> bool {
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten();
    devices.flatten().any(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
    })
}
