//! Finds and opens the devices that libtorch can use, and explains why a GPU cannot be used.
//!
//! A worker restricts itself to one GPU. It then creates no CUDA context on another, reads the
//! right GPU's free memory, and survives a fault of another GPU.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::Library;
use tch::{Kind, Tensor};
use zwerm_core::training::Devices;
use zwerm_local::memory;
use zwerm_proto::{Failure, FailureKind};

use crate::cuda::attention;
use crate::cuda::driver::{Driver, Gpu};
use crate::recovery;

const VISIBLE_DEVICES_VAR: &str = "CUDA_VISIBLE_DEVICES";
const DEVICE_ORDER_VAR: &str = "CUDA_DEVICE_ORDER";
/// Set in a worker that has re-executed itself with only one GPU visible.
const SINGLE_GPU_VAR: &str = "ZWERM_TORCH_NARROWED";
/// Shorter than the agent's timeout for the whole survey.
const PROBE_TIMEOUT: Duration = Duration::from_secs(90);
const NVIDIA_PCI_VENDOR: &str = "0x10de";
const DISPLAY_PCI_CLASS: &str = "0x03";

pub enum Device {
    Cpu,
    Gpu(Gpu),
}

/// Makes CUDA number GPUs as `nvidia-smi` does, rather than the fastest first.
///
/// # Safety
///
/// No other thread may be running.
pub unsafe fn order_gpus_by_pci_bus() {
    if env::var_os(DEVICE_ORDER_VAR).is_none() {
        // SAFETY: nobody else reads the environment now.
        unsafe { env::set_var(DEVICE_ORDER_VAR, "PCI_BUS_ID") };
    }
}

/// Lists the usable devices. Each GPU is tried in a subprocess, so that a broken one cannot crash
/// or hang this process.
pub fn survey() -> Devices {
    let mut devices = Devices::default();
    let mut problems = Vec::new();
    let gpus = gpus().unwrap_or_else(|error| {
        problems.push(format!("{error:#}"));
        Vec::new()
    });
    let deadline = Instant::now() + PROBE_TIMEOUT;
    let start_probe = |gpu: &Gpu| {
        let (sender, outcome) = sync_channel(1);
        let uuid = gpu.uuid.clone();
        thread::spawn(move || sender.send(probe(&uuid)));
        outcome
    };
    let outcomes: Vec<_> = gpus.iter().map(start_probe).collect();
    for (index, (gpu, outcome)) in gpus.into_iter().zip(outcomes).enumerate() {
        let name = format!("cuda:{index}");
        let outcome = outcome.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        match outcome.unwrap_or_else(|_| Err(anyhow!("it hangs"))) {
            Ok(()) => devices.usable.push(name.clone()),
            Err(error) => problems.push(format!("{name} ({}, {}): {error}", gpu.model, gpu.uuid)),
        }
        devices.uuids.insert(name, gpu.uuid);
    }
    if devices.usable.is_empty() {
        devices.usable.push("cpu".to_owned());
    }
    devices.trouble = (!problems.is_empty()).then(|| problems.join("; "));
    devices
}

/// Runs `zwerm-torch probe` on one GPU.
fn probe(uuid: &str) -> Result<()> {
    let output = Command::new(env::current_exe()?)
        .args(["probe", "--device", uuid])
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        return Ok(());
    }
    match String::from_utf8_lossy(&output.stdout).trim() {
        "" => bail!("trying it ended with {}", output.status),
        cause => bail!("{cause}"),
    }
}

impl Device {
    /// Opens `cpu`, `cuda:N` or a GPU's UUID. Call this before any other work, since it may
    /// re-execute the process.
    pub fn open(name: &str) -> Result<Self, Failure> {
        Self::try_open(name)
            .map_err(|error| FailureKind::Usage.because(format!("cannot use {name}: {error:#}")))
    }

    /// Like [`Self::open`], but returns the bare cause of a failure.
    pub fn try_open(name: &str) -> Result<Self> {
        if name == "cpu" {
            return Ok(Self::Cpu);
        }
        let index: Option<usize> = name.strip_prefix("cuda:").and_then(|n| n.parse().ok());
        ensure!(
            index.is_some() || name.starts_with("GPU-"),
            "a device is cpu or cuda:N"
        );
        let mut gpus = gpus()?;
        let index = match env::var_os(SINGLE_GPU_VAR) {
            Some(_) => Some(0),
            None => index.or_else(|| gpus.iter().position(|gpu| gpu.uuid == name)),
        };
        let index = index.filter(|&index| index < gpus.len());
        let gpu = gpus.remove(index.context("this machine has no such GPU")?);
        if !gpus.is_empty() && env::var_os(SINGLE_GPU_VAR).is_none() {
            let mut command = Command::new(env::current_exe()?);
            command.args(env::args_os().skip(1));
            // `exec` returns only if it fails.
            bail!(
                command
                    .env(VISIBLE_DEVICES_VAR, &gpu.uuid)
                    .env(SINGLE_GPU_VAR, "1")
                    .exec()
            );
        }
        load_cuda_backend()?;
        attention::disable_cudnn();
        let device = Self::Gpu(gpu);
        // Run one small kernel, which fails if the GPU is full or libtorch has no code for it.
        let ones = || Tensor::ones([8, 8], (Kind::Float, device.torch()));
        recovery::catch(|| ones().matmul(&ones()).double_value(&[0, 0]))?;
        Ok(device)
    }

    pub fn torch(&self) -> tch::Device {
        match self {
            Self::Cpu => tch::Device::Cpu,
            Self::Gpu(_) => tch::Device::Cuda(0),
        }
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Cpu => None,
            Self::Gpu(gpu) => Some(gpu),
        }
    }

    /// Returns the device's free bytes. Call this on the thread that opened the device.
    pub fn free_memory(&self) -> Result<u64> {
        match Driver::get().filter(|_| self.gpu().is_some()) {
            Some(driver) => driver
                .free_memory()
                .context("its free memory cannot be read"),
            None => Ok(memory::free()),
        }
    }

    /// Reserves GPU memory for this process by allocating and freeing it: libtorch's caching
    /// allocator keeps it for later tensors. No-op on the CPU, whose memory the agent accounts for.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        if self.gpu().is_some() {
            let allocate = || drop(Tensor::empty([bytes as i64], (Kind::Uint8, self.torch())));
            recovery::catch(allocate).context("its memory cannot be reserved")?;
        }
        Ok(())
    }
}

/// Lists the visible GPUs. Fails if the machine has a GPU but no working driver.
fn gpus() -> Result<Vec<Gpu>> {
    let Some(driver) = Driver::get() else {
        ensure!(
            !has_nvidia_card(),
            "NVIDIA's driver is not installed (there is no libcuda.so.1)"
        );
        return Ok(Vec::new());
    };
    let gpus = driver.gpus()?;
    ensure!(
        !gpus.is_empty() || env::var_os(VISIBLE_DEVICES_VAR).is_some() || !has_nvidia_card(),
        "its driver finds no GPU, though there is one on the bus"
    );
    Ok(gpus)
}

/// Loads libtorch's CUDA backend, which registers itself. The linker leaves this library out, since
/// no symbol refers to it.
fn load_cuda_backend() -> Result<()> {
    // SAFETY: it is the CUDA half of the libtorch that this program is linked to.
    let backend = unsafe { Library::new("libtorch_cuda.so") }.map_err(|error| {
        let cause = Failure::from_chain(&error);
        anyhow!("this libtorch lacks its CUDA parts ({cause}): run `zwermd fetch-libtorch` on this machine")
    })?;
    std::mem::forget(backend);
    Ok(())
}

/// Whether the PCI bus has an NVIDIA display or 3D controller.
fn has_nvidia_card() -> bool {
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten();
    devices.flatten().any(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").trim() == NVIDIA_PCI_VENDOR && read("class").starts_with(DISPLAY_PCI_CLASS)
    })
}
